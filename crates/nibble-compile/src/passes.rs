//! The passes, in their order.

use anyhow::Result;
use nibble_graph::Graph;
use nibble_graph::schema::ExpertLayout;

use self::Pass::{Rule, Whole, WithOptions};
use self::When::{Always, Fusion, PackDense};
use crate::site::{self, Site};
use crate::{attention, checks, constants, experts, general, hybrid, linear};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether nodes are merged into fewer launches. No result changes by a bit.
    pub fusion: bool,
    /// Whether products with unquantised weights become `Linear`. If not, they stay MatMul and Gemm.
    pub pack_dense: bool,
    pub expert_layout: ExpertLayout,
}

enum When {
    Always,
    Fusion,
    PackDense,
}

/// A pass gets and leaves a graph in topological order and without dead nodes, in time proportional to its size.
enum Pass {
    /// Is tried on each node in turn; see [`site::rewrite`].
    Rule(for<'a> fn(&mut Site<'_, 'a>) -> site::Replacement<'a>),
    /// For a pass that can fail, keeps notes from node to node, or reorders nodes.
    Whole(fn(&mut Graph<'_>) -> Result<()>),
    WithOptions(fn(&mut Graph<'_>, Options) -> Result<()>),
}

const PASSES: &[(When, Pass)] = &[
    // Constants come first, since the later rules look for them.
    (Always, Rule(constants::fold)),
    (Always, Rule(constants::hoist_branches)),
    (Always, Whole(general::share_unsqueezes)),
    // Lowering: from a model's spellings to typed nodes.
    (Always, Rule(general::split_skip_norm)),
    (Always, Rule(general::softmax)),
    (Always, Whole(linear::weights::verify)),
    (Always, Rule(linear::recode::dequantized_matmul)),
    (Always, Rule(linear::recode::unpack_rare)),
    (Always, Rule(linear::recode::widen_two_bits)),
    (Always, Rule(linear::weights::quantized)),
    (PackDense, Rule(linear::weights::dense)),
    (Always, Rule(linear::lookup::quantized)),
    (Always, Rule(linear::lookup::trim_padding)),
    (PackDense, Whole(linear::lookup::dense)),
    (Always, Whole(linear::weights::share_width)),
    (Always, WithOptions(|graph, options| experts::lower(graph, options.expert_layout))),
    (Always, Rule(experts::shared_expert)),
    (Always, Whole(attention::lower)),
    (Always, Whole(attention::paged::lower)),
    (Always, Rule(hybrid::lower)),
    (Always, Whole(hybrid::sequences::check_once)),
    // Into a `Linear`, from the inside out. All but the norm need a product with only biases around it.
    (Fusion, Rule(linear::fusion::bias)),
    (Fusion, Rule(linear::gate::gate)),
    (Fusion, Rule(linear::fusion::siblings)),
    (Fusion, Rule(experts::residual)),
    (Fusion, Rule(linear::fusion::residual)),
    (Fusion, Rule(linear::fusion::side)),
    (Fusion, Rule(linear::fusion::shape_of_norm)),
    (Fusion, Rule(linear::fusion::norm)),
    (Fusion, Rule(general::mask_sum)),
    (Always, Whole(general::note_token_counts)),
    // Hybrids. Gated attention is made of what the two rules before it give.
    (Fusion, Rule(hybrid::fusion::delta_rule)),
    (Fusion, Rule(hybrid::fusion::rotation)),
    (Fusion, Rule(hybrid::fusion::output_gate)),
    (Fusion, Whole(hybrid::gated_attention::fuse)),
    // A pruned head's rows are picked behind the last attention, whose surroundings must be inside it by now.
    (Fusion, Rule(attention::pruning::gather_after_residual)),
    (Fusion, Rule(linear::fusion::residual)),
    (Always, Whole(checks::hoist_ragged)),
    // The checks are now where they stay. The states that they guard are still in nodes of their own.
    (Always, Whole(checks::defer_states)),
    (Fusion, Rule(hybrid::middle::enclose)),
    (Always, Rule(linear::fusion::note_chains)),
    (Fusion, Whole(linear::fusion::note_routers)),
    (Fusion, Whole(linear::fusion::offer_norms)),
];

/// Rewrites a graph of claimed nodes into the nodes that run. Fails for a node that must stop the model from loading.
pub fn compile(graph: &mut Graph<'_>, options: Options) -> Result<()> {
    graph.drop_dead_nodes();
    for (when, pass) in PASSES {
        let wanted = match when {
            Always => true,
            Fusion => options.fusion,
            PackDense => options.pack_dense,
        };
        match pass {
            Rule(rule) if wanted => site::rewrite(graph, rule),
            Whole(pass) if wanted => pass(graph)?,
            WithOptions(pass) if wanted => pass(graph, options)?,
            _ => {}
        }
    }
    Ok(())
}
