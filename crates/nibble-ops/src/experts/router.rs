//! From scores to each token's experts: `kernels/experts/choice.cuh`, and the launches that sort tokens by expert and
//! bring them together again.

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::nodes::{Experts, ExpertsForm, Weighting};

use super::{Rows, Step};
use crate::norm::{Gain, row_threads};
use crate::{Buffer, Call, Place, Planner, Tensor, c_type};

/// The threads of `route.cu`, and the most pairs that one launch of it both chooses and sorts.
const ROUTE_THREADS: usize = 1024;
const MOST_PAIRS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Router {
    form: ExpertsForm,
    scores: Rows,
    given_weights: Option<Rows>,
    shared_gate: Option<Rows>,
}

/// The tensor as one row for each token. Unlike [`Planner::rows`], rows need no alignment, so they stay in the router's
/// output.
fn token_rows(planner: &mut Planner<'_>, name: &str, tensor: &Tensor, tokens: usize, width: usize) -> Result<Rows> {
    ensure!(
        tensor.shape.last() == Some(&width) && tensor.count() == tokens * width,
        "{name} has shape {:?}, but {tokens} tokens need [{tokens}, {width}]",
        tensor.shape
    );
    match tensor.place.zip(tensor.row_stride()) {
        Some(rows) => Ok(rows),
        None => Ok((planner.contiguous(tensor)?.address()?, width)),
    }
}

impl Router {
    /// `None` if there are no tokens.
    pub fn of(planner: &mut Planner<'_>, node: &Experts, tokens: usize) -> Result<Option<Self>> {
        let (form, scores) = (node.form, planner.input(node.scores)?);
        let [given_weights, shared_gate] =
            [node.given_weights, node.shared.map(|shared| shared.gate)].map(|id| planner.optional(id));
        let mut rows = |name, tensor, width| token_rows(planner, name, tensor, tokens, width);
        let router = Self {
            form,
            scores: rows("router_probs", scores, form.count)?,
            given_weights: given_weights.map(|weights| rows("router_weights", weights, form.count)).transpose()?,
            shared_gate: shared_gate.map(|gate| rows("the shared expert's gate", gate, 1)).transpose()?,
        };
        Ok((tokens > 0).then_some(router))
    }

    pub fn has_shared(&self) -> bool {
        self.shared_gate.is_some()
    }

    /// The experts of one token.
    pub fn slots(&self) -> usize {
        self.form.winners + usize::from(self.has_shared())
    }

    /// The number of experts that this many tokens are expected to reach, if each picks its own at random.
    pub fn reached(&self, tokens: usize) -> usize {
        let ExpertsForm { count, winners, .. } = self.form;
        let missed = (1.0 - winners as f64 / count as f64).powi(tokens as i32);
        (count as f64 * (1.0 - missed)).round() as usize + usize::from(self.has_shared())
    }

    pub fn experts(&self) -> usize {
        self.form.count
    }

    /// Where the scores are, if the choice and the shares need no other buffer.
    pub fn scores_alone(&self) -> Option<Place> {
        let (scores, _) = self.scores;
        let has_gate = self.shared_gate.is_none_or(|(gate, _)| gate.buffer == scores.buffer);
        (has_gate && self.given_weights.is_none()).then_some(scores)
    }

    pub fn buffers(&self) -> Vec<Buffer> {
        [Some(self.scores), self.given_weights, self.shared_gate]
            .into_iter()
            .flatten()
            .map(|rows| rows.0.buffer)
            .collect()
    }

    pub fn define(&self, kernel: KernelSpec) -> KernelSpec {
        kernel.with("LANE_SCORES", self.form.count.div_ceil(32))
    }

    pub fn append(&self, call: Call) -> Call {
        let weighting = match self.form.weighting {
            Weighting::SoftmaxOfWinners => 0,
            Weighting::SoftmaxOfAll => 1,
            Weighting::SparseMixer => 2,
            Weighting::Given { normalized } => 3 + usize::from(normalized),
        };
        let [given_weights, shared_gate] = [self.given_weights, self.shared_gate].map(Option::unzip);
        call.nested("router", |call| {
            call.reads("scores", self.scores.0)
                .reads("weights", given_weights.0)
                .reads("shared_gate", shared_gate.0)
                .long("score_stride", self.scores.1)
                .long("weight_stride", given_weights.1.unwrap_or(0))
                .long("gate_stride", shared_gate.1.unwrap_or(0))
                .int("experts", self.form.count)
                .int("winners", self.form.winners)
                .int("weighting", weighting)
        })
    }
}

/// A step's pairs of a token and an expert. Each has a row in both projections' outputs.
pub(super) struct Pairs {
    pub count: usize,
    pub rows: Place,
    pub shares: Place,
}

impl Pairs {
    pub fn new(planner: &mut Planner<'_>, step: &Step) -> Result<Self> {
        let count = step.tokens * step.router.slots();
        let mut words = || planner.scratch(DataType::I32, &[count]).address();
        Ok(Self { count, rows: words()?, shares: words()? })
    }

    /// Room for a row of `width` for each pair. Rows are padded to whole vectors.
    pub fn scratch(&self, planner: &mut Planner<'_>, dtype: DataType, width: usize) -> Result<Rows> {
        let stride = width.next_multiple_of(8);
        Ok((planner.scratch(dtype, &[self.count, stride]).address()?, stride))
    }

    /// Adds each token's rows of `outputs` by their shares.
    pub fn combine(&self, step: &Step, outputs: Rows) -> Call {
        const THREADS: usize = 128;
        let kernel = KernelSpec::new("experts/combine.cu", "experts_combine");
        self.mix(kernel, step.hidden.div_ceil(8 * THREADS), THREADS, step, outputs).writes("y", step.y)
    }

    /// The same, and the RMS norm of the result. The type has 16 bits, and 8 divides the width.
    pub fn combine_and_normalize(&self, step: &Step, outputs: Rows, gain: Gain, normalized: Place) -> Call {
        let kernel = KernelSpec::new("experts/combine_norm.cu", "experts_combine_norm");
        self.mix(kernel, 1, row_threads(step.hidden), step, outputs)
            .writes_vectors("y", step.y)
            .reads_vectors("gain", gain.place)
            .writes_vectors("normalized", normalized)
            .float("inverse_width", 1.0 / step.hidden as f32)
            .float("epsilon", gain.epsilon)
    }

    /// What those two launches share. Each token gets this many blocks.
    fn mix(&self, kernel: KernelSpec, blocks: usize, threads: usize, step: &Step, outputs: Rows) -> Call {
        let kernel = kernel.with("ELEMENT", c_type(step.dtype)).with("SLOTS", step.router.slots());
        let (residual, residual_stride) = step.residual.unzip();
        let call = Call::new(kernel, [step.tokens, blocks, 1], threads)
            .traffic(step.dtype.bytes((self.count + 2 * step.tokens) * step.hidden))
            .reads_vectors("outputs", outputs.0)
            .reads("rows", self.rows)
            .reads("shares", self.shares)
            .reads_vectors("residual", residual)
            .long("stride", outputs.1)
            .long("residual_stride", residual_stride.unwrap_or(0))
            .int("width", step.hidden);
        Call { early_reads: vec![self.rows.buffer, self.shares.buffer], ..call }
    }
}

/// The pairs, sorted by expert (`kernels/experts/group.cuh`).
pub(super) struct Sorted {
    pub pairs: Pairs,
    /// No routing makes more.
    pub most_groups: usize,
    group_rows: usize,
    pub groups: Place,
    pub sources: Place,
}

impl Sorted {
    /// Plans the routing, into groups of at most `group_rows`.
    pub fn plan(planner: &mut Planner<'_>, step: &Step, group_rows: usize) -> Result<Self> {
        let (router, tokens) = (&step.router, step.tokens);
        let pairs = Pairs::new(planner, step)?;
        // Each expert that is reached has one group, and another for each further `group_rows`.
        let reached = (router.experts() + usize::from(router.has_shared())).min(pairs.count);
        let most_groups = reached + if tokens > group_rows { (pairs.count - reached) / group_rows } else { 0 };
        let mut words = |count: usize| planner.scratch(DataType::I32, &[count]).address();
        let (groups, sources) = (words(4 * most_groups)?, words(pairs.count)?);

        let sorted = Self { pairs, most_groups, group_rows, groups, sources };
        let one_launch = sorted.pairs.count <= MOST_PAIRS && tokens <= 64;
        if !one_launch {
            planner.launch(route(step, sorted.pairs.rows, sorted.pairs.shares, true, None));
        }
        planner.launch(route(step, sorted.pairs.rows, sorted.pairs.shares, one_launch, Some(&sorted)));
        Ok(sorted)
    }
}

/// A launch of `route.cu`. One that only chooses leaves each pair's expert in `rows`.
pub(super) fn route(step: &Step, rows: Place, shares: Place, chooses: bool, sorts: Option<&Sorted>) -> Call {
    /// The warps that choose in a block that does nothing else. With more, they queue for its schedulers.
    const CHOOSERS: usize = 4;
    const MOST_BLOCKS: usize = 16;
    let kernel = KernelSpec::new("experts/route.cu", "experts_route").with("ELEMENT", c_type(step.dtype));
    let kernel = step.router.define(kernel).with("MOST_PAIRS", MOST_PAIRS);
    let spread = step.tokens.div_ceil(CHOOSERS).min(MOST_BLOCKS).max(step.tokens.div_ceil(ROUTE_THREADS / 32));
    let call = Call::new(kernel, [if sorts.is_some() { 1 } else { spread }, 1, 1], ROUTE_THREADS);
    step.router
        .append(call)
        .writes("shares", shares)
        .writes("rows", rows)
        .writes("sources", sorts.map(|sorted| sorted.sources))
        .writes_vectors("groups", sorts.map(|sorted| sorted.groups))
        .int("tokens", step.tokens)
        .int("group_rows", sorts.map_or(0, |sorted| sorted.group_rows))
        .int("most_groups", sorts.map_or(0, |sorted| sorted.most_groups))
        .flag("chooses", chooses)
        .flag("sorts", sorts.is_some())
}
