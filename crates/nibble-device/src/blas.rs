//! Products that the vendor's library computes, as plain data.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{Address, Kernel, Launch};

/// The scratch memory that every product is given, aligned to 256 bytes.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// What the addresses of the three matrices are multiples of.
pub const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    Float16,
    Bfloat16,
    Float32,
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Self::Float32 { 4 } else { 2 }
    }
}

/// How the rows of X, or the columns of W, lie in memory. Strides are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Strides {
    /// Whether K is the contiguous axis.
    pub k_inner: bool,
    /// Of the axis that is not contiguous.
    pub outer: i64,
    pub batch: i64,
}

/// `Y = alpha X W + beta Y`, summed in fp32. X is `[batch, tokens, k]`, W is `[batch, k, n]`, and Y is row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matmul {
    pub element: Element,
    pub batch: i64,
    pub tokens: i64,
    pub n: i64,
    pub k: i64,
    pub x: Strides,
    pub w: Strides,
    /// The bits of alpha and beta, as fp32.
    pub factors: [u32; 2],
}

/// The library's `cublasLtMatmulAlgo_t`, which any process with the same version of it may use again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub struct Algorithm(pub [u64; 8]);

/// The addresses of one product. In this order they are the `params` of its [`Launch`].
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    pub x: Address,
    pub w: Address,
    pub y: Address,
    pub workspace: Address,
}

impl Operands {
    pub fn of(launch: &Launch) -> Result<Self> {
        let words = <[[u8; 8]; 4]>::try_from(launch.params.as_chunks().0).ok();
        let [x, w, y, workspace] = words.context("a library call takes four addresses")?.map(Address::from_le_bytes);
        Ok(Self { x, w, y, workspace })
    }
}

/// A device's library of matrix products.
pub trait Blas: Sync {
    /// The device's model and the library's version: all that a winner depends on, besides its product.
    fn identity(&self) -> String;
    /// Up to `most` algorithms that can compute the product, the library's first choice first.
    fn candidates(&self, matmul: &Matmul, most: usize) -> Result<Vec<Algorithm>>;
    /// Multiplies zeros by each of `warm_ups` and then by each of `timed`, and returns the time of the latter.
    fn time(&self, matmul: &Matmul, algorithm: Algorithm, warm_ups: &[Address], timed: &[Address]) -> Result<Duration>;
    /// The [`Kernel::library_call`] that computes the product. Equal arguments give equal handles.
    fn kernel(&self, matmul: &Matmul, algorithm: Algorithm) -> Kernel;
}
