//! Splits the claimed nodes of a graph into groups that can each run as one step.

use nibble_graph::{Graph, ValueId};

/// The fewest groups such that no path leaves a group and comes back, in an order in which they can run.
///
/// Each node goes into the last group that it can, which keeps the preparation of an operand beside its user.
pub(crate) fn partition(graph: &Graph<'_>, claimed: &[bool]) -> Vec<Vec<usize>> {
    // For each value, how many groups from the end its producer must be at least: [if claimed, if not].
    let mut distance = vec![[0, 0]; graph.values.len()];
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let kind = usize::from(!claimed[index]);
        let own = node.outputs.iter().flatten().map(|id| distance[id.0][kind]).max().unwrap_or(0);
        for id in node.inputs.iter().flatten() {
            let [if_claimed, if_not] = &mut distance[id.0];
            *if_claimed = own.max(*if_claimed);
            *if_not = (own + usize::from(claimed[index])).max(*if_not);
        }
        if claimed[index] {
            groups.resize(groups.len().max(own + 1), Vec::new());
            groups[own].push(index);
        }
    }
    groups.reverse();
    groups.iter_mut().for_each(|group| group.reverse());
    groups
}

/// The graph of one group. Values keep their ids.
pub fn extract<'a>(graph: &Graph<'a>, group: &[usize]) -> Graph<'a> {
    let flags = || vec![false; graph.values.len()];
    let (mut made, mut used_inside, mut used_outside) = (flags(), flags(), flags());
    graph.outputs.iter().for_each(|id| used_outside[id.0] = true);
    for (index, node) in graph.nodes.iter().enumerate() {
        let inside = group.binary_search(&index).is_ok();
        let used = if inside { &mut used_inside } else { &mut used_outside };
        node.inputs.iter().flatten().for_each(|id| used[id.0] = true);
        node.outputs.iter().flatten().for_each(|id| made[id.0] = inside);
    }
    let ids = || (0..graph.values.len()).map(ValueId);
    Graph {
        values: graph.values.clone(),
        nodes: group.iter().map(|&index| graph.nodes[index].clone()).collect(),
        inputs: ids().filter(|&id| used_inside[id.0] && !made[id.0] && graph[id].constant.is_none()).collect(),
        outputs: ids().filter(|id| made[id.0] && used_outside[id.0]).collect(),
    }
}

#[cfg(test)]
mod tests {
    use nibble_graph::{DataType, Node};

    use super::*;

    /// Node `i` makes value `i` from the listed values.
    fn graph(inputs: &[&[usize]]) -> Graph<'static> {
        let mut graph = Graph::default();
        for inputs in inputs {
            let output = graph.add_intermediate(String::new(), DataType::F16);
            graph.nodes.push(Node {
                name: String::new(),
                domain: String::new(),
                op_type: String::new(),
                version: 1,
                inputs: inputs.iter().map(|&id| Some(ValueId(id))).collect(),
                outputs: vec![Some(output)],
                attributes: Default::default(),
            });
            graph.outputs = vec![output];
        }
        graph
    }

    #[test]
    fn foreign_nodes_at_the_ends_do_not_split() {
        let graph = graph(&[&[], &[], &[0, 1], &[2], &[2]]);
        assert_eq!(partition(&graph, &[false, true, true, false, true]), [[1, 2, 4]]);
        assert!(partition(&graph, &[false; 5]).is_empty());
    }

    #[test]
    fn a_path_through_foreign_nodes_splits_once() {
        // 0 reaches 4 directly and through 2 and 3. Node 1 only prepares an operand of 4.
        let graph = graph(&[&[], &[], &[0], &[2], &[0, 1, 3]]);
        let groups = partition(&graph, &[true, true, false, false, true]);
        assert_eq!(groups, [vec![0], vec![1, 4]]);
        let last = extract(&graph, &groups[1]);
        assert_eq!((last.inputs, last.outputs), (vec![ValueId(0), ValueId(3)], vec![ValueId(4)]));
    }
}
