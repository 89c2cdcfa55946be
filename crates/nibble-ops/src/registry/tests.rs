//! What the general operators launch, and why nodes are declined.

use nibble_graph::Attribute::Int;
use nibble_graph::DataType::{self, F16, F32, F64, I64, U8};
use nibble_graph::ValueId;

use super::*;
use crate::{Buffer, NodePlan, Planner, Tensor};

const TARGET: Target = Target { multiprocessors: 4, ..Target::SMALLEST };

fn tensor(dtype: DataType, shape: &[usize]) -> Tensor {
    Tensor::new(dtype, shape, Buffer::Value(ValueId(0)).into())
}

fn plan(domain: &str, op_type: &str, attributes: &[(&str, i64)], inputs: &[Tensor]) -> Result<NodePlan> {
    let mut graph = Graph::default();
    let ids: Vec<_> = inputs.iter().map(|input| graph.add_intermediate("input".into(), input.dtype)).collect();
    let node = Node::new("node", domain, op_type, ids, [graph.add_intermediate("output".into(), F16)]);
    let node = attributes.iter().fold(node, |node, &(name, value)| node.with(name, Int(value)));
    check(&graph, &node)?;
    let inputs: Vec<_> = inputs.iter().map(Some).collect();
    let mut planner = Planner::new(&TARGET, 0, &inputs, &node.outputs).reading(&node.inputs);
    parse(&graph, &node)?.plan(&mut planner)?;
    Ok(planner.finish())
}

/// A compile-time parameter of a plan's only launch.
fn parameter(plan: Result<NodePlan>, name: &str) -> String {
    let [call] = &plan.unwrap().calls[..] else { panic!("there is not exactly one launch") };
    call.kernel.defines.iter().find(|define| define.0 == name).unwrap().1.to_string()
}

#[test]
fn known_integers_launch_nothing() {
    let inputs = [Tensor::known(I64, &[2, 1], [7, -7]), Tensor::known(I64, &[2], [2, 3])];
    let plan = plan("", "Div", &[], &inputs).unwrap();
    assert_eq!(plan.outputs, [Some(Tensor::known(I64, &[2, 2], [3, 2, -3, -2]))]);
    assert_eq!(plan.calls, []);
}

#[test]
fn gather_moves_vectors_only_from_aligned_rows() {
    let unit = |table| parameter(plan("", "Gather", &[], &[table, tensor(I64, &[3])]), "UNIT");
    assert_eq!(unit(tensor(F16, &[5, 16])), "Vector");
    assert_eq!(unit(tensor(F16, &[5, 12])), "f16");
    assert_eq!(unit(tensor(F16, &[5, 16]).narrowed(1, 4, 8)), "f16");
    assert_eq!(unit(tensor(F16, &[16, 8]).permuted(&[1, 0])), "f16");
}

#[test]
fn matmul_stages_an_operand_along_its_contiguous_axis() {
    let inputs = [tensor(F16, &[8, 8]), tensor(F16, &[8, 8])];
    assert_eq!(parameter(plan("", "Gemm", &[], &inputs), "B_K_INNER"), "false");
    assert_eq!(parameter(plan("", "Gemm", &[("transB", 1)], &inputs), "B_K_INNER"), "true");
}

#[test]
fn the_general_matmul_nbits_tiles_several_tokens_and_checks_weights_given_at_run_time() {
    let plan = |tokens, rows| {
        let inputs = [tensor(F32, &[tokens, 32]), tensor(U8, &[rows, 1, 16]), tensor(F32, &[4])];
        plan(MICROSOFT_DOMAIN, "MatMulNBits", &[("K", 32), ("N", 4), ("block_size", 32)], &inputs)
    };
    assert_eq!([1, 2].map(|tokens| parameter(plan(tokens, 4), "TILE")), ["1", "4"]);
    assert!(plan(1, 3).unwrap_err().to_string().starts_with("B has shape [3, 1, 16]"));
}

#[test]
fn rows_are_copied_only_where_no_aligned_view_exists() {
    let rows = |tensor: Tensor| {
        let mut planner = Planner::new(&TARGET, 0, &[], &[]);
        let (_, stride) = planner.rows(&tensor).unwrap();
        (stride, planner.finish().calls.iter().map(|call| call.kernel.name.as_str()).collect::<Vec<_>>().join(" "))
    };
    let matrix = tensor(F16, &[2, 3, 32]);
    assert_eq!(rows(matrix.narrowed(2, 8, 16)), (32, "".into()));
    assert_eq!(rows(matrix.narrowed(2, 4, 16)), (16, "copy".into()));
    assert_eq!(rows(matrix.narrowed(2, 0, 11)), (16, "copy zero".into()));
}

#[test]
fn refusals_name_their_cause() {
    let reason =
        |op_type, attributes, inputs: &[Tensor]| plan("", op_type, attributes, inputs).unwrap_err().to_string();
    assert_eq!(reason("Tanh", &[("mode", 1)], &[tensor(F16, &[1])]), "attribute mode is not supported");
    assert_eq!(reason("Tanh", &[], &[tensor(F64, &[1])]), "input 0 of type float64 is not supported");
    assert_eq!(reason("Softsign", &[], &[tensor(F16, &[1])]), "the operator is not supported");
    assert!(reason("Add", &[], &[tensor(F16, &[1 << 30, 1]), tensor(F16, &[1 << 30])]).ends_with("is too large"));
}
