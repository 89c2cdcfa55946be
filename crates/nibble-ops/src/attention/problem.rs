//! One step of one attention node: its checked shapes and places, and the kernel arguments made of them.

use std::f32::consts::LOG2_E;

use anyhow::{Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{
    Attention, AttentionOperands, AttentionSettings, BlockLayout, CacheView, Pages, QuantizedCache, Sections,
};
use nibble_graph::{DataType, ValueId};

use super::bias::Bias;
use super::gated;
use crate::strided::blocks;
use crate::{Arg, Buffer, Call, Place, Planner, c_type};

const MOST_HEAD_SIZE: usize = AttentionSettings::MOST_HEAD_SIZE;

/// A matrix with a row for each token: its place, and its row stride in elements.
pub(super) type Rows = (Place, usize);

#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub settings: AttentionSettings,
    pub operands: AttentionOperands,
    /// A ragged step counts as a batch of one, with all the tokens.
    pub batch: usize,
    pub tokens: usize,
    pub head_size: usize,
    /// Of one head of a sequence, or of a block.
    pub cache_rows: usize,
    pub paging: Option<Paging>,
    /// Of the keys' cache and of the values'.
    pub row_bytes: [usize; 2],
    /// The total length if [`AttentionSettings::uses_total`], and 0 otherwise.
    pub total: usize,
    /// The sequences may be longer than the cache, which keeps their newest tokens.
    pub evicts: bool,
    /// The cache is another node's, which has appended this step's tokens already.
    pub borrowed: bool,
    /// The past keys and values, unless they have no rows.
    pub past: Option<[Place; 2]>,
    pub past_rows: usize,
    /// The present keys and values.
    pub caches: [Place; 2],
    pub spans: Place,
    /// Q, K and V.
    pub projections: [Rows; 3],
    /// Rotated channels, or 0.
    pub rotary: usize,
    /// Cosines, sines, positions, the query's gain and the key's.
    pub head_constants: [Option<Place>; 5],
    pub sinks: Option<Place>,
    pub bias: Bias,
    /// Of a quantised cache's keys and values.
    pub cache_scales: [Option<Place>; 2],
    pub y: Place,
    /// `output_qk`.
    pub report: Option<Place>,
}

/// What a ragged step on a paged cache adds to a [`Problem`].
#[derive(Clone, Copy)]
pub(super) struct Paging {
    pub layout: BlockLayout,
    pub blocks: usize,
    /// The block table, and its shape.
    pub table: Place,
    pub sequences: usize,
    pub columns: usize,
    pub slots: Place,
    pub has_slot_mapping: bool,
    /// The most tokens that a sequence may have.
    pub longest: usize,
    /// The work lists of the decode and the prefill kernel, once there are any.
    pub tasks: Option<Place>,
    pub runs: Option<Place>,
    pub most_runs: usize,
}

impl Paging {
    /// `PagedLengths` has checked the ranks. Also returns the block size.
    fn new(planner: &mut Planner<'_>, pages: Pages, operands: &AttentionOperands) -> Result<(Self, usize)> {
        let (table, keys) = (planner.input(pages.block_table)?, planner.input(operands.past.map(|[keys, _]| keys))?);
        let paging = Self {
            layout: pages.layout,
            blocks: keys.shape[0],
            table: planner.contiguous(table)?.address()?,
            sequences: table.shape[0],
            columns: table.shape[1],
            slots: planner.input(pages.slots)?.address()?,
            has_slot_mapping: pages.has_slot_mapping,
            longest: planner.known(pages.longest)?[0] as usize,
            tasks: None,
            runs: None,
            most_runs: 0,
        };
        Ok((paging, keys.shape[pages.layout.token_axis()]))
    }
}

/// An optional input, row-major and aligned to 16 bytes, once its shape has been checked.
pub(super) fn dense(
    planner: &mut Planner<'_>,
    id: Option<ValueId>,
    name: &str,
    shape: &[usize],
) -> Result<Option<Place>> {
    let Some(tensor) = planner.optional(id) else { return Ok(None) };
    ensure!(tensor.shape[..] == *shape, "{name} has shape {:?}, but must be {shape:?}", tensor.shape);
    let place = planner.contiguous(tensor)?.address()?;
    if place.offset.is_multiple_of(16) {
        return Ok(Some(place));
    }
    let aligned = planner.scratch(tensor.dtype, shape).address()?;
    planner.copy_into(tensor, aligned)?;
    Ok(Some(aligned))
}

/// Two such inputs of one shape.
pub(super) fn dense_pair(
    planner: &mut Planner<'_>,
    ids: Option<[ValueId; 2]>,
    names: [&str; 2],
    shape: &[usize],
) -> Result<[Option<Place>; 2]> {
    let [first, second] = [0, 1].map(|index| dense(planner, ids.map(|ids| ids[index]), names[index], shape));
    Ok([first?, second?])
}

impl Problem {
    /// Checks the inputs and makes the outputs.
    pub fn new(planner: &mut Planner<'_>, node: &Attention) -> Result<Self> {
        let (settings, operands) = (node.settings, node.operands);
        let (query, spans) = (planner.input(operands.query)?, planner.input(node.spans)?);
        let (paged, total) = match node.cache {
            CacheView::Contiguous { total } => (None, planner.known(total)?[0] as usize),
            CacheView::Paged(pages) => (Some(Paging::new(planner, pages, &operands)?), 0),
        };
        let paging = paged.map(|(paging, _)| paging);
        let [batch, tokens, width] = match (&query.shape[..], paging) {
            (&[batch, tokens, width], None) => [batch, tokens, width],
            (&[tokens, width] | &[1, tokens, width], Some(_)) => [1, tokens, width],
            (shape, None) => bail!("the query has shape {shape:?}, but must be [batch, tokens, channels]"),
            (shape, Some(_)) => bail!("the query has shape {shape:?}, but must be [tokens, channels]"),
        };
        let leading = &query.shape[..query.shape.len() - 1];
        if settings.gated.is_some() {
            gated::positions(planner, operands.positions, [batch, tokens])?;
        }
        ensure!(
            tokens == planner.known(node.tokens)?[0] as usize && (paging.is_some() || batch == spans.shape[0]),
            "the query has {batch} x {tokens} tokens, unlike another that shares its {}",
            if paging.is_some() { "cumulative_sequence_length" } else { "seqlens_k" }
        );
        let AttentionSettings { dtype, heads, kv_heads, .. } = settings;
        let heads_in_query = match operands.key_value {
            Some(_) if settings.gated.is_some() => 2 * heads,
            Some(_) => heads,
            None => heads + 2 * kv_heads,
        };
        let head_size = width / heads_in_query;
        ensure!(
            width.is_multiple_of(8 * heads_in_query) && (8..=MOST_HEAD_SIZE).contains(&head_size),
            "the query's {width} channels must be {heads_in_query} heads whose size is a multiple of 8, up to \
             {MOST_HEAD_SIZE}"
        );

        let (rotary, head_constants) = head_constants(planner, node, [batch, tokens], head_size)?;
        let [key, past_key] =
            [operands.key_value, operands.past].map(|pair| planner.optional(pair.map(|[keys, _]| keys)));
        let may_borrow = tokens > 0 && settings.gated.is_none() && paging.is_none();
        let borrowed = may_borrow && key.is_some_and(|key| key.shape.get(1) == Some(&0));
        let past_rows = match paged {
            Some((_, block_size)) => block_size,
            None => past_key.and_then(|past| past.shape.get(2).copied()).unwrap_or(0),
        };
        let evicts = settings.sliding_cache && total > past_rows;
        let cache_rows = if evicts { past_rows } else { past_rows.max(total) };
        check_capacity(settings, borrowed, past_rows, cache_rows)?;
        let (cache_type, widths) = settings.cache_row(head_size)?;
        let shape = |index: usize, rows| match paging {
            None => [batch, kv_heads, rows, widths[index]],
            Some(Paging { layout: BlockLayout::HeadMajor, blocks, .. }) => [blocks, kv_heads, rows, widths[index]],
            Some(Paging { layout: BlockLayout::TokenMajor, blocks, .. }) => [blocks, rows, kv_heads, widths[index]],
        };
        let names = if paging.is_some() { ["key_cache", "value_cache"] } else { ["past_key", "past_value"] };
        let past_key = dense(planner, operands.past.map(|[keys, _]| keys), names[0], &shape(0, past_rows))?;
        let past_value = dense(planner, operands.past.map(|[_, values]| values), names[1], &shape(1, past_rows))?;
        let past = past_key.zip(past_value).map(<[Place; 2]>::from).filter(|_| past_rows > 0);
        let mut present = |index: usize| match past {
            Some(past) if borrowed && operands.present[index].is_none() => Ok(past[index]),
            _ => planner.output(operands.present[index], cache_type, &shape(index, cache_rows)).address(),
        };
        let caches = [present(0)?, present(1)?];
        let report = operands.scores.map(|scores| planner.output(scores, dtype, &[batch, heads, tokens, total]));
        let appended =
            if borrowed { vec![batch, 0, kv_heads * head_size] } else { [leading, &[kv_heads * head_size]].concat() };
        let output_shape = [leading, &[heads * head_size]].concat();
        Ok(Self {
            settings,
            operands,
            batch,
            tokens,
            head_size,
            cache_rows,
            paging,
            row_bytes: widths.map(|width| cache_type.bytes(width)),
            total: if settings.uses_total() { total } else { 0 },
            evicts,
            borrowed,
            past,
            past_rows,
            caches,
            spans: spans.address()?,
            projections: projections(planner, &operands, heads * head_size, &appended)?,
            rotary,
            head_constants,
            bias: Bias::default(),
            sinks: dense(planner, operands.sinks, "head_sink", &[heads])?,
            cache_scales: cache_scales(planner, node, head_size)?,
            y: planner.output(operands.output, dtype, &output_shape).address()?,
            report: report.and_then(|report| report.place),
        })
    }

    /// The most tokens that a sequence may have.
    pub fn longest(&self) -> usize {
        self.paging.map_or(self.tokens, |paging| paging.longest)
    }

    /// The queries of a sequence that share a KV head in the decode kernels. Beside prompts most have one token.
    pub fn usual_columns(&self) -> usize {
        let is_mixed = self.paging.is_some() && self.longest() > super::decode::MOST_TOKENS;
        self.settings.group() * if is_mixed { 1 } else { self.longest() }
    }

    /// How many times a cache has `cache_rows` rows.
    pub fn cache_heads(&self) -> usize {
        self.paging.map_or(self.batch, |paging| paging.blocks) * self.settings.kv_heads
    }

    pub fn window(&self) -> usize {
        self.settings.window.unwrap_or(usize::MAX).min(i32::MAX as usize)
    }

    /// PagedAttention has no other form.
    pub fn takes_tensor_cores(&self) -> bool {
        // A bias counts positions, which are the cache's rows unless it evicts or is expanded for the step.
        let by_rows = !self.settings.sliding_cache && self.settings.quantized.is_none();
        let has_bias = self.settings.has_bias && !by_rows;
        self.paging.is_some() || AttentionSettings { has_bias, ..self.settings }.is_ordinary()
    }

    /// For a kernel that expands both caches: (sequences taken at once x KV heads, blocks that share a head, 2). `wanted`
    /// blocks for each cache fill the GPU. In a ragged step one sequence may be all the work, so it gets that many.
    pub fn expanding_grid(&self, wanted: usize) -> Result<[usize; 3]> {
        const RAGGED_AT_ONCE: usize = 4;
        let kv_heads = self.settings.kv_heads;
        let (at_once, sharing) = match self.paging {
            Some(paging) => (paging.sequences.min(RAGGED_AT_ONCE), 1),
            None => (self.batch, self.batch),
        };
        Ok([blocks(at_once * kv_heads, 1)?, (wanted / (sharing * kv_heads)).max(1), 2])
    }

    pub fn positions(&self) -> Option<Place> {
        self.head_constants[2]
    }

    pub fn positions_mut(&mut self) -> &mut Option<Place> {
        &mut self.head_constants[2]
    }

    pub fn scale(&self) -> f32 {
        self.settings.scale.unwrap_or(1.0 / (self.head_size as f32).sqrt())
    }

    pub fn has_sink(&self) -> bool {
        self.settings.smooth_softmax || self.sinks.is_some()
    }

    /// The kernels' name for the widest type that divides the rows of both caches, and those rows' lengths in it.
    pub fn row_units(&self) -> (&'static str, [usize; 2]) {
        let divides = |&(_, size): &(_, usize)| self.row_bytes.iter().all(|bytes| bytes.is_multiple_of(size));
        let (name, size) = [("Vector", 16), ("u32", 4), ("u16", 2)].into_iter().find(divides).unwrap_or(("u8", 1));
        (name, self.row_bytes.map(|bytes| bytes / size))
    }

    /// Keys in a tile. It follows the head size alone, since it shapes the order of summation.
    pub fn tile_keys(&self) -> usize {
        (16384 / self.head_size.next_power_of_two()).min(128)
    }

    pub fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        let mut kernel =
            KernelSpec::new(source, name).with("ELEMENT", c_type(self.settings.dtype)).with("HEAD", self.head_size);
        if let Some(paging) = self.paging {
            kernel = kernel.with("LAYOUT", format!("{:?}", paging.layout));
        }
        match self.settings.quantized.map(|cache| cache.dtype) {
            None => kernel,
            Some(DataType::I8) => kernel.with("CODE", "Int8"),
            Some(DataType::U8) => kernel.with("CODE", "Int4"),
            Some(_) => kernel.with("CODE", "Fp8"),
        }
    }

    /// Adds the parameters of `variant.cuh` for the head; neutral ones unless `used`, so that variants are shared.
    pub fn with_head(&self, kernel: KernelSpec, used: bool) -> KernelSpec {
        let kernel = match self.settings.gated.filter(|_| used) {
            Some(Sections { sizes: [a, b, c], interleaved }) => {
                kernel.with("GATED", format!("{a},{b},{c}")).with("SECTIONS_INTERLEAVED", interleaved)
            }
            None => kernel,
        };
        kernel
            .with("QK_NORM", u8::from(used && self.head_constants[3].is_some()))
            .with("ROTARY", if used { self.rotary } else { 0 })
            .with("INTERLEAVED", u8::from(used && self.settings.interleaved))
    }

    /// Adds those for the softmax.
    pub fn with_softmax(&self, kernel: KernelSpec) -> KernelSpec {
        let kernel = if self.settings.has_bias { kernel.with("BIASED", true) } else { kernel };
        kernel.with("KEYS", self.tile_keys()).with("SOFTCAP", u8::from(self.settings.softcap.is_some()))
    }

    /// Appends a `Problem` of `problem.cuh`.
    pub fn append(&self, call: Call) -> Call {
        call.nested("problem", |call| {
            let call = call
                .writes_vectors("keys", self.caches[0])
                .writes_vectors("values", self.caches[1])
                .reads("spans", self.spans)
                .reads("fault", Place::from(Buffer::Fault));
            let sizes = |call: Call, batch| {
                call.int("batch", batch)
                    .int("tokens", self.tokens)
                    .int("kv_heads", self.settings.kv_heads)
                    .int("group", self.settings.group())
            };
            match self.paging {
                None => sizes(call, self.batch).int("cache_rows", self.cache_rows).int("window", self.window()),
                Some(paging) => sizes(call.reads("table", paging.table).reads("slots", paging.slots), paging.sequences)
                    .int("columns", paging.columns)
                    .int("block_shift", self.cache_rows.ilog2() as usize)
                    .int("window", self.window())
                    .flag("causal", self.settings.causal),
            }
        })
    }

    /// Appends `Projections` and then `HeadConstants`.
    pub fn append_inputs(&self, call: Call, projections: [Rows; 3]) -> Call {
        let [(q, q_stride), (k, k_stride), (v, v_stride)] = projections;
        self.append_constants(call.nested("in", |call| {
            call.reads_vectors("q", q)
                .reads_vectors("k", k)
                .reads_vectors("v", v)
                .long("q_stride", q_stride)
                .long("k_stride", k_stride)
                .long("v_stride", v_stride)
        }))
    }

    /// Appends `HeadConstants`.
    pub fn append_constants(&self, call: Call) -> Call {
        let [cos, sin, positions, q_gain, k_gain] = self.head_constants;
        call.nested("constants", |call| {
            call.reads_vectors("cos", cos)
                .reads_vectors("sin", sin)
                .reads("positions", positions)
                .reads_vectors("q_gain", q_gain)
                .reads_vectors("k_gain", k_gain)
                .float("epsilon", self.settings.norm_epsilon)
                .int("positions_stride", self.settings.gated.map_or(0, |_| self.batch * self.tokens))
        })
    }

    /// Appends `CacheScales`.
    pub fn append_scales(&self, call: Call) -> Call {
        let per_channel = self.settings.quantized.map_or([false; 2], |cache| cache.per_channel);
        call.nested("scales", |call| {
            call.array("scales", self.cache_scales, Call::reads).array("per_channel", per_channel, Call::flag)
        })
    }

    /// Appends a `Scoring`.
    pub fn append_scoring(&self, call: Call) -> Call {
        let (scale, softcap) = (self.scale(), self.settings.softcap);
        let to_logit = softcap.unwrap_or(scale);
        call.nested("scoring", |call| {
            let bias = |call: Call| {
                // The prefill kernels read pairs.
                let align = if super::decode::serves(self) { 1 } else { 4 };
                call.arg("rows", Arg::Pointer { place: self.bias.place, written: false, align })
                    .array("strides", self.bias.strides.into_iter().take(3), Call::long)
                    .float("to_logit", to_logit)
            };
            call.nested("bias", bias)
                .reads("sinks", self.sinks)
                .float("to_exponent", if self.settings.has_bias { LOG2_E } else { to_logit * LOG2_E })
                .float("inside_cap", softcap.map_or(0.0, |cap| scale / cap))
                .flag("has_sink", self.has_sink())
        })
    }

    /// The bytes of the queries and the outputs, and of the cache if it is full.
    pub fn traffic(&self) -> usize {
        let seen = self.window() + self.longest();
        let rows = match self.paging {
            None => self.batch * self.cache_rows.min(seen),
            Some(Paging { blocks, sequences, columns, .. }) => {
                (sequences * (columns * self.cache_rows).min(seen)).min(blocks * self.cache_rows)
            }
        };
        let queries = self.settings.dtype.bytes(self.batch * self.tokens * self.settings.heads * self.head_size);
        2 * queries + rows * self.settings.kv_heads * (self.row_bytes[0] + self.row_bytes[1])
    }
}

fn check_capacity(settings: AttentionSettings, borrowed: bool, past_rows: usize, cache_rows: usize) -> Result<()> {
    if let Some(window) = settings.window.filter(|_| settings.sliding_cache) {
        ensure!(!borrowed, "the key has no tokens, but a cache with sliding_window_cache=1 cannot be borrowed");
        ensure!(
            past_rows >= window,
            "past_key has {past_rows} rows, but sliding_window_cache=1 needs at least the window of {window}: allocate \
             that many, or export the model with windowed_kv_cache=false"
        );
    }
    ensure!(
        !borrowed || cache_rows == past_rows,
        "the key has no tokens, so the past must hold all {cache_rows} of total_sequence_length, but has {past_rows} rows"
    );
    Ok(())
}

fn cache_scales(planner: &mut Planner<'_>, node: &Attention, head_size: usize) -> Result<[Option<Place>; 2]> {
    let Some(cache) = node.settings.quantized else { return Ok([None; 2]) };
    let [keys, values] = [0, 1].map(|side| {
        let (attribute, input) = QuantizedCache::NAMES[side];
        let scales = planner.input(node.operands.cache_scales.map(|scales| scales[side]))?;
        let count = if cache.per_channel[side] { node.settings.kv_heads * head_size } else { 1 };
        ensure!(
            scales.count() == count,
            "{input} has shape {:?}, but its {attribute} needs {count} scales",
            scales.shape
        );
        planner.contiguous_place(scales)
    });
    Ok([keys?, values?])
}

/// `shape` is that of the key and of the value.
fn projections(
    planner: &mut Planner<'_>,
    operands: &AttentionOperands,
    q_width: usize,
    shape: &[usize],
) -> Result<[Rows; 3]> {
    let query = planner.input(operands.query)?;
    let (place, stride) = planner.rows(query)?;
    let mut all =
        [0, q_width, q_width + shape[shape.len() - 1]].map(|offset| (place.advanced(query.dtype, offset), stride));
    for ((id, name), rows) in operands.key_value.into_iter().flatten().zip(["key", "value"]).zip(&mut all[1..]) {
        let tensor = planner.input(id)?;
        ensure!(tensor.shape[..] == *shape, "the {name} has shape {:?}, but must be {shape:?}", tensor.shape);
        *rows = planner.rows(tensor)?;
    }
    Ok(all)
}

/// The number of rotated channels, and [`Problem::head_constants`].
fn head_constants(
    planner: &mut Planner<'_>,
    Attention { settings, operands, cache, .. }: &Attention,
    step: [usize; 2],
    head_size: usize,
) -> Result<(usize, [Option<Place>; 5])> {
    let [q_gain, k_gain] = dense_pair(planner, operands.gains, ["q_norm_weight", "k_norm_weight"], &[head_size])?;
    let Some([cos, _]) = operands.tables.filter(|_| settings.rotary) else {
        return Ok((0, [None, None, None, q_gain, k_gain]));
    };
    let table = &planner.input(cos)?.shape;
    ensure!(
        matches!(table[..], [_, width] if width > 0 && width.is_multiple_of(8) && 2 * width <= head_size),
        "cos_cache has shape {table:?}, but its rows must be a multiple of 8 wide, up to half the head size {head_size}"
    );
    let [cos, sin] = dense_pair(planner, operands.tables, ["cos_cache", "sin_cache"], table)?;
    let positions = match settings.gated {
        Some(_) => planner.contiguous_place(&gated::positions(planner, operands.positions, step)?)?,
        // `PagedLengths` has counted them.
        None if matches!(cache, CacheView::Paged(_)) => {
            planner.contiguous_place(planner.optional(operands.positions))?
        }
        None => dense(planner, operands.positions, "position_ids", &step)?,
    };
    Ok((2 * table[1], [cos, sin, positions, q_gain, k_gain]))
}
