//! Everything that kernel choice may depend on, besides shapes and types.

use nibble_graph::schema::ExpertLayout;

/// How MatMul and Gemm run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmMode {
    Invariant,
    Tree,
    Tuned,
}

impl GemmMode {
    /// The value of the option `gemm`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invariant => "invariant",
            Self::Tree => "tree",
            Self::Tuned => "tuned",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The architecture that kernels are written for: the device's, or 80 under `arch=sm_80`.
    pub arch: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block may ask for.
    pub shared_per_block: usize,
    pub shared_per_multiprocessor: usize,
    /// The memory's peak speed, or 0 if it is unknown.
    pub memory_bytes_per_ns: usize,
    /// Whether `wgmma` and tensor maps may be used.
    pub warpgroup_mma: bool,
    /// Whether a block may store into another of its cluster by `st.async`.
    pub cluster_stores: bool,
    pub prefetch: bool,
    /// Whether operators offer phases for the one-kernel step.
    pub persistent: bool,
    pub fusion: bool,
    pub batch_invariant: bool,
    /// Whether large steps multiply 4-bit weights in 8 bits.
    pub int8_activations: bool,
    pub gemm: GemmMode,
    pub expert_layout: ExpertLayout,
    /// Whether long products take a tile that serves any number of tokens. It has the bits of the quickest, and stands
    /// in for that one while it is compiled.
    pub stand_ins: bool,
}

impl Target {
    /// The smallest supported GPU with the default options. What is claimed and fused is the same on any other.
    pub const SMALLEST: Self = Self {
        arch: 80,
        multiprocessors: 16,
        shared_per_block: 99 << 10,
        shared_per_multiprocessor: 100 << 10,
        memory_bytes_per_ns: 0,
        warpgroup_mma: false,
        cluster_stores: false,
        prefetch: true,
        persistent: false,
        fusion: true,
        batch_invariant: false,
        int8_activations: false,
        gemm: GemmMode::Invariant,
        expert_layout: ExpertLayout::Auto,
        stand_ins: false,
    };

    /// Whether a kernel may start while the one ahead of it still runs.
    pub fn overlaps(&self) -> bool {
        self.prefetch && self.arch >= 90
    }

    /// Whether a block of the decode chain leaves room on its multiprocessor for one of the next launch. If not, it may
    /// use all registers, and the next launch cannot fetch anything before it ends, whatever the architecture.
    pub(crate) fn shares_multiprocessors(&self) -> bool {
        /// What the driver takes for each resident block.
        const RESERVED: usize = 1 << 10;
        2 * (self.half_shared() + RESERVED) <= self.shared_per_multiprocessor
    }

    /// The shared memory of a block in the decode chain. Two such blocks fit on a multiprocessor where it has room for
    /// overlap, beside a small kernel's, and never three: so each launch puts exactly one block on each.
    pub(crate) fn half_shared(&self) -> usize {
        const HOPPER_HALF: usize = 111 << 10;
        self.shared_per_block.min(HOPPER_HALF)
    }
}
