//! Plans LinearAttention and GatedDeltaNet.

use anyhow::{Context, Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::nodes::{Delta, DeltaForm, DeltaSettings};

use super::batch::{Batch, CapturePlaces};
use super::{MOST, Rows, chunked, expect_shape};
use crate::strided::blocks;
use crate::{Buffer, Call, Op, Place, Planner, Tensor, c_type};

const THREADS: usize = 128;
/// The columns of a state that one block takes.
const COLUMNS: usize = 32;
const MOST_KEY_SIZE: usize = DeltaSettings::MOST_KEY_SIZE;
const MOST_QUERIES: usize = DeltaSettings::MOST_QUERIES;

pub(super) struct Sizes {
    /// The leading axes of every input that has one row for each token.
    leading: Vec<usize>,
    /// A ragged batch is one row of all its tokens.
    pub batch: usize,
    pub tokens: usize,
    pub query_heads: usize,
    pub key_heads: usize,
    /// Of the values and the state.
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl Sizes {
    fn packed([query, key, value]: [&Tensor; 3], query_heads: usize, heads: usize) -> Result<Self> {
        let (&[batch, tokens, queries], &[_, _, keys], &[_, _, values]) =
            (&query.shape[..], &key.shape[..], &value.shape[..])
        else {
            bail!("query, key and value must have 3 axes");
        };
        let (key_size, value_size) = (queries / query_heads, values / heads);
        let key_heads = keys.checked_div(key_size).unwrap_or(0);
        expect_shape("query", Some(query), &[batch, tokens, query_heads * key_size])?;
        expect_shape("key", Some(key), &[batch, tokens, key_heads * key_size])?;
        expect_shape("value", Some(value), &[batch, tokens, heads * value_size])?;
        Ok(Self { leading: vec![batch, tokens], batch, tokens, query_heads, key_heads, heads, key_size, value_size })
    }

    fn net([query, key, value]: [&Tensor; 3], past: Option<&Tensor>, ragged: bool) -> Result<Self> {
        let ([leading @ .., query_heads, key_size], &[.., heads, value_size]) = (&query.shape[..], &value.shape[..])
        else {
            bail!("query and value must have 3 or 4 axes");
        };
        let (batch, tokens) = match *leading {
            [batch, tokens] => (batch, tokens),
            [total] if ragged => (1, total),
            [total] => {
                let batch = past.and_then(|past| past.shape.first()).context("3 axes need an initial_state")?;
                ensure!(total.is_multiple_of(*batch), "{total} tokens do not divide among {batch} sequences");
                (*batch, total.checked_div(*batch).unwrap_or(0))
            }
            _ => bail!("query has shape {:?}; it must have 3 or 4 axes", query.shape),
        };
        expect_shape("key", Some(key), &query.shape)?;
        expect_shape("value", Some(value), &[leading, &[heads, value_size]].concat())?;
        let (leading, query_heads, key_size) = (leading.to_vec(), *query_heads, *key_size);
        Ok(Self { leading, batch, tokens, query_heads, key_heads: query_heads, heads, key_size, value_size })
    }

    fn check(&self) -> Result<()> {
        let &Self { tokens, query_heads, key_heads, heads, key_size, value_size, .. } = self;
        ensure!((1..=MOST_KEY_SIZE).contains(&key_size), "keys have {key_size} channels, not 1 to {MOST_KEY_SIZE}");
        let divides = |few: usize, many: usize| few > 0 && many > 0 && many.is_multiple_of(few);
        ensure!(
            divides(key_heads, heads) && (divides(query_heads, heads) || divides(heads, query_heads)),
            "{query_heads} query heads and {key_heads} key heads cannot be shared evenly among {heads} value heads"
        );
        ensure!(query_heads <= MOST_QUERIES * heads, "more than {MOST_QUERIES} query heads read one state");
        let widest = heads.max(query_heads).saturating_mul(key_size.max(value_size));
        ensure!(tokens.max(widest) <= MOST, "there are {tokens} tokens of {widest} channels; the limit is {MOST}");
        ensure!(value_size < COLUMNS << 16, "values have {value_size} channels, and the limit is 2^21 - 1");
        Ok(())
    }

    /// The shape of a tensor with these axes for each token.
    fn per_token(&self, inner: &[usize]) -> Vec<usize> {
        [&self.leading, inner].concat()
    }
}

/// The past state, row-major and aligned to 16 bytes.
fn aligned(planner: &mut Planner<'_>, past: &Tensor) -> Result<Place> {
    if let Some(place) = past.place.filter(|place| past.is_contiguous() && place.offset.is_multiple_of(16)) {
        return Ok(place);
    }
    let place = planner.scratch(past.dtype, &past.shape).address()?;
    planner.copy_into(past, place)?;
    Ok(place)
}

impl Op for Delta {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let vectors = [planner.input(self.query)?, planner.input(self.key)?, planner.input(self.value)?];
        let [past, decay, beta] = [self.past, self.decay, self.beta].map(|id| planner.optional(id));
        let (sizes, net) = match self.settings.form {
            DeltaForm::Packed { query_heads, heads, .. } => (Sizes::packed(vectors, query_heads, heads)?, false),
            DeltaForm::Net { .. } => (Sizes::net(vectors, past, self.batching.ragged.is_some())?, true),
        };
        sizes.check()?;
        let Sizes { query_heads, key_heads, heads, key_size, value_size, .. } = sizes;
        let batch = Batch::of(planner, &self.batching, sizes.batch, sizes.tokens)?;
        let queries = query_heads.div_ceil(heads);
        ensure!(!net || queries == 1, "{query_heads} query heads are more than the {heads} value heads");
        let of_heads = |heads, size| sizes.per_token(&if net { vec![heads, size] } else { vec![heads * size] });
        let state_shape =
            batch.state_shape(&if net { [heads, value_size, key_size] } else { [heads, key_size, value_size] });
        expect_shape("the past state", past, &state_shape)?;

        let (unit, gates, beta_sigmoid) = match self.settings.form {
            DeltaForm::Packed { fused: false, .. } => ("None", "Given", false),
            DeltaForm::Packed { fused: true, .. } => ("Rounded", "Rounded", true),
            DeltaForm::Net { unit_length, log_rate, beta_sigmoid } => {
                (if unit_length { "Epsilon" } else { "None" }, if log_rate { "LogRate" } else { "Given" }, beta_sigmoid)
            }
        };
        let per_key = decay.is_some_and(|decay| decay.shape[..] == of_heads(heads, key_size));
        let shared_beta = !net && beta.is_some_and(|beta| beta.shape[..] == sizes.per_token(&[1]));
        expect_shape("decay", decay.filter(|_| !per_key), &sizes.per_token(&[heads]))?;
        expect_shape("beta", beta.filter(|_| !shared_beta), &sizes.per_token(&[heads]))?;
        expect_shape("the gates' rate", planner.optional(self.rate), &[heads])?;
        expect_shape("dt_bias", planner.optional(self.bias), &[heads])?;

        let dtype = vectors[0].dtype;
        let in_chunks = dtype.is_half() && !per_key && chunked::serves(&sizes, &batch, planner.target);
        let output = planner.output(self.y, dtype, &of_heads(heads * queries, value_size));
        let present = planner.output(self.present, self.settings.state_type, &state_shape);
        let past = past.map(|past| aligned(planner, past)).transpose()?;
        let past = batch.past(planner, past, &present)?;
        ensure!(!per_key || self.batching.capture.is_none(), "state_update cannot hold a decay for each key channel");
        let token_record = heads + key_heads * key_size + heads * value_size;
        let capture =
            batch.capture(planner, &self.batching, DataType::F32, |capacity| vec![capacity * token_record])?;
        let mut rows = [Rows::default(); 5];
        for (index, tensor) in vectors.map(Some).into_iter().chain([decay, beta]).enumerate() {
            let of = if in_chunks && index < vectors.len() { Rows::of_vectors } else { Rows::of };
            rows[index] =
                tensor.map(|tensor| of(planner, tensor, sizes.leading.len())).transpose()?.unwrap_or_default();
        }
        let [rate, bias, factor] =
            [self.rate, self.bias, self.query_factor].map(|id| planner.contiguous_place(planner.optional(id)));
        let step = Step {
            unit,
            gates,
            beta_sigmoid,
            decay: decay.map_or("None", |_| if per_key { "PerKey" } else { "PerHead" }),
            delta: beta.is_some(),
            value_major: net,
            gate_type: self.settings.gate_type,
            heads_per_beta: if shared_beta { heads } else { 1 },
            scale: self.settings.query_scale(key_size),
            constants: [rate?, bias?, factor?],
            sizes,
            batch,
            capture,
            rows,
            output,
            present,
            past,
        };
        // It comes first, since it may read the past of a long sequence for the capture.
        if !in_chunks || step.batch.is_ragged() || capture.capacity > 0 {
            plan_token_by_token(planner, &step, per_key, in_chunks)?;
        }
        if in_chunks { chunked::plan(planner, &step) } else { Ok(()) }
    }
}

/// A checked step. The strings name the cases of `kernels/hybrid/tokens.cuh`.
pub(super) struct Step {
    pub sizes: Sizes,
    pub batch: Batch,
    capture: CapturePlaces,
    unit: &'static str,
    gates: &'static str,
    decay: &'static str,
    beta_sigmoid: bool,
    delta: bool,
    value_major: bool,
    gate_type: DataType,
    heads_per_beta: usize,
    pub scale: f32,
    /// The query, the key, the value, the decay and beta.
    pub rows: [Rows; 5],
    /// The gates' rate, their bias and the queries' factor.
    constants: [Option<Place>; 3],
    pub output: Tensor,
    pub present: Tensor,
    pub past: Option<Place>,
}

impl Step {
    pub fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        self.batch
            .define(KernelSpec::new(source, name))
            .with("ELEMENT", c_type(self.output.dtype))
            .with("KEY_SIZE", self.sizes.key_size)
            .with("DELTA", self.delta)
    }

    /// Adds the parameters of `tokens.cuh`.
    pub fn with_tokens(&self, kernel: KernelSpec) -> KernelSpec {
        kernel
            .with("GATE", c_type(self.gate_type))
            .with("DECAY", self.decay)
            .with("UNIT", self.unit)
            .with("GATES", self.gates)
            .with("BETA_SIGMOID", self.beta_sigmoid)
    }

    pub fn with_state(&self, kernel: KernelSpec) -> KernelSpec {
        kernel
            .with("STATE", c_type(self.present.dtype))
            .with("VALUE_SIZE", self.sizes.value_size)
            .with("VALUE_MAJOR", self.value_major)
    }

    /// Appends a `Tokens`.
    pub fn append_tokens(&self, call: Call) -> Call {
        let Sizes { query_heads, key_heads, heads, .. } = self.sizes;
        let ([query, key, value, decay, beta], [rate, bias, query_factor]) = (self.rows, self.constants);
        call.nested("in", |call| {
            let rows = [("query", query), ("key", key), ("value", value), ("decay", decay), ("beta", beta)];
            rows.into_iter()
                .fold(call, |call, (name, rows)| rows.append_to(name, call))
                .reads("rate", rate)
                .reads("bias", bias)
                .reads("query_factor", query_factor)
                .int("heads", heads)
                .int("heads_per_query", heads.div_ceil(query_heads))
                .int("heads_per_key", heads / key_heads)
                .int("heads_per_beta", self.heads_per_beta)
        })
    }

    /// The bytes of the queries and the keys.
    pub fn key_traffic(&self) -> usize {
        let Sizes { batch, tokens, query_heads, key_heads, key_size, .. } = self.sizes;
        self.output.dtype.bytes(batch * tokens * (query_heads + key_heads) * key_size)
    }
}

/// With `long_in_chunks` it leaves the long sequences to [`chunked`].
fn plan_token_by_token(planner: &mut Planner<'_>, step: &Step, per_key: bool, long_in_chunks: bool) -> Result<()> {
    let (Sizes { tokens, query_heads, heads, value_size, .. }, Step { batch, capture, .. }) = (&step.sizes, step);
    let queries = query_heads.div_ceil(*heads);
    // Short steps take the small tile, which leaves room for their neighbours.
    let tile = if *tokens <= 8 || long_in_chunks || queries > 1 || per_key { 4 } else { 16 };
    let name = if step.unit == "Rounded" { "linear_attention_fused" } else { "linear_attention" };
    let kernel = step
        .with_state(step.with_tokens(step.kernel("hybrid/recurrence.cu", name)))
        .with("QUERIES", queries)
        .with("ROUND_STATE", planner.target.batch_invariant && step.present.dtype != DataType::F32)
        .with("TILE", tile)
        .with("CAPTURE", capture.capacity);
    let mut call = Call::new(kernel, [blocks(batch.count * heads, 1)?, value_size.div_ceil(COLUMNS), 1], THREADS)
        .traffic(2 * (batch.state_traffic(&step.present) + step.output.bytes()) + step.key_traffic());
    call.early_reads.extend(step.past.filter(|_| !batch.is_ragged()).map(|place| place.buffer));
    let call = step
        .append_tokens(call)
        .writes("out", step.output.place)
        .writes_vectors("present", step.present.place)
        .reads_vectors("past", step.past)
        .writes("update", capture.update)
        .reads("capture_counts", capture.counts)
        .reads("capture_active", capture.active)
        .reads("fault", Place::from(Buffer::Fault));
    planner.launch(batch.append(call).flag("long_in_chunks", long_in_chunks).float("scale", step.scale));
    Ok(())
}
