//! Plans LinearAttention and GatedDeltaNet.

use anyhow::{Context, Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::{DataType, Graph, Node};

use super::settings::{BIAS, Form, QUERY_FACTOR, RATE, Settings};
use super::{MOST, Rows, expect_shape};
use crate::strided::blocks;
use crate::{Buffer, Call, Op, Place, Planner, Tensor, c_type};

const THREADS: usize = 128;
/// The columns of a state that one block takes.
const COLUMNS: usize = 32;
/// What a thread's registers hold.
const MOST_KEY_SIZE: usize = 256;
const MOST_QUERIES: usize = 8;

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    Ok(Box::new(Settings::of(graph, node)?))
}

struct Sizes {
    /// The leading axes of every input that has one row for each token.
    leading: Vec<usize>,
    batch: usize,
    tokens: usize,
    query_heads: usize,
    key_heads: usize,
    /// Of the values and the state.
    heads: usize,
    key_size: usize,
    value_size: usize,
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

    fn net([query, key, value]: [&Tensor; 3], past: Option<&Tensor>) -> Result<Self> {
        let ([leading @ .., query_heads, key_size], &[.., heads, value_size]) = (&query.shape[..], &value.shape[..])
        else {
            bail!("query and value must have 3 or 4 axes");
        };
        let (batch, tokens) = match *leading {
            [batch, tokens] => (batch, tokens),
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

impl Op for Settings {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let vectors = [planner.input(0)?, planner.input(1)?, planner.input(2)?];
        let [past, decay, beta] = [self.slots.past, self.slots.decay, self.slots.beta].map(|at| planner.optional(at));
        let (sizes, net) = match self.form {
            Form::Packed { query_heads, heads, .. } => (Sizes::packed(vectors, query_heads, heads)?, false),
            Form::Net { .. } => (Sizes::net(vectors, past)?, true),
        };
        sizes.check()?;
        let Sizes { batch, tokens, query_heads, key_heads, heads, key_size, value_size, .. } = sizes;
        let queries = query_heads.div_ceil(heads);
        ensure!(!net || queries == 1, "{query_heads} query heads are more than the {heads} value heads");
        let of_heads = |heads, size| sizes.per_token(&if net { vec![heads, size] } else { vec![heads * size] });
        let state_shape = if net { [batch, heads, value_size, key_size] } else { [batch, heads, key_size, value_size] };
        expect_shape("the past state", past, &state_shape)?;

        let (unit, gates, beta_sigmoid) = match self.form {
            Form::Packed { fused: false, .. } => ("None", "Given", false),
            Form::Packed { fused: true, .. } => ("Rounded", "Rounded", true),
            Form::Net { unit_length, log_rate, beta_sigmoid } => {
                (if unit_length { "Epsilon" } else { "None" }, if log_rate { "LogRate" } else { "Given" }, beta_sigmoid)
            }
        };
        let per_key = decay.is_some_and(|decay| decay.shape == of_heads(heads, key_size));
        let shared_beta = !net && beta.is_some_and(|beta| beta.shape == sizes.per_token(&[1]));
        expect_shape("decay", decay.filter(|_| !per_key), &sizes.per_token(&[heads]))?;
        expect_shape("beta", beta.filter(|_| !shared_beta), &sizes.per_token(&[heads]))?;
        expect_shape("the gates' rate", planner.optional(RATE), &[heads])?;
        expect_shape("dt_bias", planner.optional(BIAS), &[heads])?;

        // The size of the kernel's `Token`. Short steps take the small tile, which leaves room for their neighbours.
        let rows = key_size.next_multiple_of(32);
        let token_bytes = size_of::<f32>() * ((1 + queries) * rows + COLUMNS + if per_key { rows } else { 4 } + 4);
        let tile = if tokens <= 8 || queries > 1 || per_key { 4 } else { 16 };
        let dtype = vectors[0].dtype;
        let name = if unit == "Rounded" { "linear_attention_fused" } else { "linear_attention" };
        let kernel = KernelSpec::new("hybrid/recurrence.cu", name)
            .with("ELEMENT", c_type(dtype))
            .with("STATE", c_type(self.state_type))
            .with("GATE", c_type(self.gate_type))
            .with("KEY_SIZE", key_size)
            .with("VALUE_SIZE", value_size)
            .with("VALUE_MAJOR", net)
            .with("QUERIES", queries)
            .with("DECAY", decay.map_or("None", |_| if per_key { "PerKey" } else { "PerHead" }))
            .with("DELTA", beta.is_some())
            .with("UNIT", unit)
            .with("GATES", gates)
            .with("BETA_SIGMOID", beta_sigmoid)
            .with("ROUND_STATE", planner.target.batch_invariant && self.state_type != DataType::F32)
            .with("TILE", tile)
            .with("SHARED_BYTES", tile * token_bytes);

        let output = planner.output(0, dtype, &of_heads(heads * queries, value_size));
        let present = planner.output(1, self.state_type, &state_shape);
        let past = past.map(|past| aligned(planner, past)).transpose()?;
        let mut call = Call::new(kernel, [blocks(batch * heads, 1)?, value_size.div_ceil(COLUMNS), 1], THREADS)
            .shared(tile * token_bytes)
            .traffic(2 * present.bytes() + output.bytes() + vectors.iter().map(|tensor| tensor.bytes()).sum::<usize>())
            .writes(output.place)
            .writes_vectors(present.place)
            .reads_vectors(past);
        call.early_reads.extend(past.map(|place| place.buffer));
        for tensor in vectors.map(Some).into_iter().chain([decay, beta]) {
            let rows = tensor.map(|tensor| Rows::of(planner, tensor, sizes.leading.len())).transpose()?;
            call = Rows::append_to(call, rows.unwrap_or_default());
        }
        for slot in [RATE, BIAS, QUERY_FACTOR] {
            call = call.reads(planner.contiguous_place(planner.optional(slot))?);
        }
        let counts =
            [tokens, heads, heads.div_ceil(query_heads), heads / key_heads, if shared_beta { heads } else { 1 }];
        let call = counts.into_iter().fold(call.reads(Place::from(Buffer::Fault)), Call::int);
        planner.launch(call.float(if self.scale == 0.0 { (key_size as f32).sqrt().recip() } else { self.scale }));
        Ok(())
    }
}
