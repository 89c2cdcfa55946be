//! Sample: from each row of logits to a token and its log-probability.

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::sample::{MOST_ROWS, MOST_TOKENS, MOST_TOPS, Settings};
use nibble_graph::schema::{FLOATS, input_type, limit_slots};
use nibble_graph::{Attributes, DataType, Graph, Node};

use crate::{Call, Op, Planner, c_type};

/// As in `kernels/sampling/`.
const SCAN_THREADS: usize = 128;
const PICK_THREADS: usize = 512;
const GROUP_TOKENS: usize = 256;
const SUMMARY_WORDS: usize = 4;

struct Sample;

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    limit_slots(node, 3, 4)?;
    input_type(graph, node, 0, FLOATS)?;
    input_type(graph, node, 1, &[DataType::I32])?;
    input_type(graph, node, 2, &[DataType::I32])?;
    Attributes::of(node).finish()?;
    Ok(Box::new(Sample))
}

impl Op for Sample {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (logits, settings, data) = (planner.input(0)?, planner.input(1)?, planner.input(2)?);
        let (&width, leading) = logits.shape.split_last().unwrap_or((&0, &[]));
        let rows: usize = leading.iter().product();
        ensure!((1..=MOST_TOKENS).contains(&width), "a row has {width} logits; it must have 1 to {MOST_TOKENS}");
        ensure!(rows <= MOST_ROWS, "there are {rows} rows of logits; the limit is {MOST_ROWS}");
        let expected = [rows, Settings::WORDS];
        ensure!(settings.shape[..] == expected, "the settings have the shape {:?}, not {expected:?}", settings.shape);

        let places = [planner.contiguous_place(logits)?, planner.contiguous_place(settings)?];
        let data_place = planner.contiguous_place(data)?;
        let inputs = |call: Call| {
            let call = call.reads("logits", places[0]).reads("settings", places[1]).reads("data", data_place);
            call.long("data_words", data.shape.iter().product()).int("width", width)
        };
        let kernel = |source, name| KernelSpec::new(source, name).with("ELEMENT", c_type(logits.dtype));
        let groups = width.div_ceil(GROUP_TOKENS);
        let summaries = planner.scratch(DataType::I64, &[rows, groups, SUMMARY_WORDS]).address()?;

        let grid = [groups.div_ceil(SCAN_THREADS / 32), rows, 1];
        let scan = Call::new(kernel("sampling/scan.cu", "sample_scan"), grid, SCAN_THREADS).traffic(logits.bytes());
        planner.launch(scan.writes("summaries", summaries).nested("in", inputs));

        let pick = Call::new(kernel("sampling/pick.cu", "sample_pick"), [rows, 1, 1], PICK_THREADS)
            .writes("tokens", planner.output(0, DataType::I32, &[rows]).address()?)
            .writes("logprobs", planner.output(1, DataType::F32, &[rows]).address()?)
            .writes("top_tokens", planner.output(2, DataType::I32, &[rows, MOST_TOPS]).address()?)
            .writes("top_logprobs", planner.output(3, DataType::F32, &[rows, MOST_TOPS]).address()?)
            .reads("summaries", summaries)
            .nested("in", inputs);
        planner.launch(pick.check("checker", "the settings of row {value} of {limit} are out of range"));
        Ok(())
    }
}
