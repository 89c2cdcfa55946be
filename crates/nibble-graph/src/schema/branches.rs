//! An `If` whose branches only pick constants, as LongRoPE's does.

use anyhow::{Context, Result, ensure};

use super::{input_type, limit_slots};
use crate::{Attributes, Constant, DataType, Graph, Node, ValueId};

/// For each output, its value if the condition holds and its value if not.
pub struct Branches<'n, 'a>(pub Vec<[&'n Constant<'a>; 2]>);

impl<'n, 'a> Branches<'n, 'a> {
    pub fn read(graph: &Graph<'_>, node: &'n Node<'a>) -> Result<Self> {
        limit_slots(node, 1, usize::MAX)?;
        input_type(graph, node, 0, &[DataType::Bool])?;
        let attributes = Attributes::of(node);
        let (then, otherwise) = (attributes.graph("then_branch")?, attributes.graph("else_branch")?);
        attributes.finish()?;
        let outputs = node.outputs.len();
        ensure!(then.outputs.len() == outputs && otherwise.outputs.len() == outputs, "a branch lacks an output");
        let pair = |slot: usize| {
            let pair = [constant(then, then.outputs[slot])?, constant(otherwise, otherwise.outputs[slot])?];
            (pair[0].dtype == pair[1].dtype && pair[0].dtype.bits() >= 8).then_some(pair)
        };
        let pairs = (0..outputs).map(pair).collect::<Option<_>>();
        pairs.map(Self).context("only branches that return constants of their own are supported")
    }
}

fn constant<'n, 'a>(branch: &'n Graph<'a>, id: ValueId) -> Option<&'n Constant<'a>> {
    if let Some(constant) = &branch[id].constant {
        return Some(constant);
    }
    let producer = branch.nodes.iter().find(|node| node.output(0) == Some(id) && node.domain.is_empty())?;
    match producer.op_type.as_str() {
        "Constant" => Attributes::of(producer).tensor("value").ok()?,
        "Identity" => constant(branch, producer.input(0)?),
        _ => None,
    }
}
