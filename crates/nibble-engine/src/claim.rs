//! Decides which nodes of a graph run here and which are left to another provider.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use nibble_graph::{Graph, ValueId};
use nibble_ops::Target;
use serde::Serialize;

use crate::known::{self, Unknowable};
use crate::partition::{extract, partition};

/// Counts of nodes, by operator and reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Declined(pub BTreeMap<String, BTreeMap<String, usize>>);

#[derive(Debug)]
pub struct Claim {
    /// Node indices, in groups that each run as one step.
    pub groups: Vec<Vec<usize>>,
    pub declined: Declined,
}

/// Has no side effects and reads no weights. `taken` lists nodes that a provider has been given already.
pub fn claim(graph: &Graph<'_>, taken: &[usize], target: &Target) -> Result<Claim> {
    let check = |node| nibble_ops::check(graph, node).err().map(|reason| format!("{reason:#}"));
    let mut reasons: Vec<Option<String>> = graph.nodes.iter().map(check).collect();
    // Fusion does not change what the host must know.
    let target = Target { fusion: false, ..target.clone() };
    let groups = loop {
        let mut claimed: Vec<bool> = reasons.iter().map(Option::is_none).collect();
        taken.iter().for_each(|&index| claimed[index] = false);
        let groups = partition(graph, &claimed);
        let mut settled = true;
        for group in &groups {
            for index in nodes_to_leave(graph, group, &target)? {
                reasons[index] = Some("a shape depends on its result, which the host cannot work out".into());
                settled = false;
            }
        }
        if settled {
            break groups;
        }
    };
    let mut declined = Declined::default();
    for (node, reason) in graph.nodes.iter().zip(reasons) {
        if let Some(reason) = reason {
            *declined.0.entry(node.op_type.clone()).or_default().entry(reason).or_default() += 1;
        }
    }
    Ok(Claim { groups, declined })
}

/// The nodes whose results a plan needs before the device has run. Once they are outside, those results are inputs.
fn nodes_to_leave(graph: &Graph<'_>, group: &[usize], target: &Target) -> Result<Vec<usize>> {
    let mut part = extract(graph, group);
    nibble_ops::prepare(&mut part, target)?;
    let ops = crate::model::parse_all(&part)?;
    let producer = |id: ValueId| group.iter().copied().find(|&index| graph.nodes[index].outputs.contains(&Some(id)));
    let to_leave = |unknowable: &Unknowable| {
        // A value that rewriting introduced has no producer in the original graph; the node that it came from goes.
        let by_name =
            || group.iter().copied().find(|&index| graph.nodes[index].name == part.nodes[unknowable.node].name);
        producer(unknowable.value).or_else(by_name).ok_or_else(|| unknowable.error(&part))
    };
    known::trace(&part, &ops).unknowable.iter().map(to_leave).collect()
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (op_type, reasons) in &self.0 {
            for (reason, count) in reasons {
                write!(f, "{separator}{count} x {op_type} ({reason})")?;
                separator = "; ";
            }
        }
        Ok(())
    }
}
