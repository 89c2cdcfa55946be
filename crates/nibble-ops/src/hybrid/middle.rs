//! Finds the middle of a gated DeltaNet layer, from its convolution to its gated norm, as each exporter spells it.
//!
//! Only the wiring and the attributes are matched here. `step.rs` checks the shapes, once it knows them.

use std::collections::BTreeSet;

use nibble_graph::{Attributes, DataType, Graph, MICROSOFT_DOMAIN, Node, ValueId};

use super::convolution::PAST;
use super::settings::{BIAS, Form, QUERY_FACTOR, RATE, Settings};

pub(super) struct Middle {
    /// Places among the nodes that were searched.
    pub members: Vec<usize>,
    /// The result, the convolution's present and the recurrence's.
    pub outputs: [Option<ValueId>; 3],
    pub convolution: Convolution,
    pub settings: Settings,
    pub past: ValueId,
    /// The query, the key and the value as the Split gives them.
    pub parts: [ValueId; 3],
    pub unit: Unit,
    pub gates: Gates,
    pub norm: Norm,
}

pub(super) struct Convolution {
    pub input: ValueId,
    pub filters: ValueId,
    pub bias: Option<ValueId>,
    pub past: ValueId,
}

/// How queries and keys get unit length.
pub(super) enum Unit {
    /// In GatedDeltaNet.
    Epsilon,
    /// By LpNormalization, with a factor on the queries.
    Rounded(Option<ValueId>),
    /// By ReduceSumSquare, Sqrt and Div. Holds the input and the output of both reductions.
    Divided([[ValueId; 2]; 2]),
}

/// The decay's logarithm is `rate * softplus(a + bias)`, with each step rounded to `math`; beta is `sigmoid(b)`.
pub(super) struct Gates {
    pub a: ValueId,
    pub b: ValueId,
    pub rate: ValueId,
    pub bias: ValueId,
    /// The constant is the logarithm of minus the rate.
    pub log_rate: bool,
    pub math: DataType,
}

pub(super) struct Norm {
    pub input: ValueId,
    pub gain: ValueId,
    pub z: ValueId,
    /// `z` in the shape in which it is applied.
    pub shaped_z: ValueId,
    pub epsilon: f32,
    /// It is an RMS norm and a product in fp32, in place of GatedRMSNorm.
    pub loose: bool,
}

impl Middle {
    /// The middle that ends in the last of `nodes`.
    pub fn find(graph: &Graph<'_>, nodes: &[Node<'_>]) -> Option<Self> {
        let mut search = Search { graph, nodes, members: BTreeSet::from([nodes.len().checked_sub(1)?]) };
        let last = nodes.last()?;
        let norm = search.norm(last)?;
        let result = search.unshaped(norm.input);
        let recurrence = search.take_if(result, |_| true)?;
        let settings = Settings::of(graph, recurrence).ok()?;
        let input = |slot| recurrence.input(slot);
        let (mut vectors, decay, beta) =
            ([input(0)?, input(1)?], input(settings.slots.decay)?, input(settings.slots.beta)?);
        let mut inside = |log_rate| {
            let [a, b] = [decay, beta].map(|id| search.before_widening(id));
            Some(Gates { a, b, rate: input(RATE)?, bias: input(BIAS)?, log_rate, math: DataType::F32 })
        };
        let (gates, unit) = match settings.form {
            Form::Net { unit_length: true, log_rate: true, beta_sigmoid: true } => (inside(true)?, Unit::Epsilon),
            Form::Net { .. } => return None,
            Form::Packed { fused: true, .. } => (inside(false)?, Unit::Rounded(input(QUERY_FACTOR))),
            Form::Packed { fused: false, .. } => {
                let reductions = [search.divided(vectors[0])?, search.divided(vectors[1])?];
                vectors = reductions.map(|[source, _]| source);
                (search.loose_gates(decay, beta)?, Unit::Divided(reductions))
            }
        };
        let parts = [vectors[0], vectors[1], input(2)?].map(|id| search.unshaped(id));
        let split = search.take(parts[0], "", "Split").filter(|split| split.outputs == parts.map(Some))?;
        let (convolution, recent) = search.convolution(split.input(0)?)?;

        let dtype = graph[convolution.input].dtype;
        let constants = [convolution.filters, gates.rate, gates.bias, norm.gain].into_iter().chain(convolution.bias);
        let suits = dtype.is_half()
            && [gates.a, gates.b, norm.z, last.output(0)?].iter().all(|&id| graph[id].dtype == dtype)
            && constants.into_iter().all(|id| graph[id].constant.is_some());
        suits.then_some(Self {
            members: search.members.into_iter().collect(),
            outputs: [last.output(0), recent, recurrence.output(1)],
            convolution,
            past: input(settings.slots.past)?,
            settings,
            parts,
            unit,
            gates,
            norm,
        })
    }
}

/// Walks from a value to its producer, which becomes a member.
struct Search<'g, 'a> {
    graph: &'g Graph<'a>,
    nodes: &'g [Node<'a>],
    members: BTreeSet<usize>,
}

impl<'g, 'a> Search<'g, 'a> {
    fn take_if(&mut self, id: ValueId, suits: impl Fn(&Node<'_>) -> bool) -> Option<&'g Node<'a>> {
        let at = self.nodes.iter().rposition(|node| node.output(0) == Some(id)).filter(|&at| suits(&self.nodes[at]))?;
        self.members.insert(at);
        Some(&self.nodes[at])
    }

    fn take(&mut self, id: ValueId, domain: &str, op_type: &str) -> Option<&'g Node<'a>> {
        self.take_if(id, |node| node.is(domain, op_type))
    }

    /// The first input of a standard operator.
    fn operand(&mut self, id: ValueId, op_type: &str) -> Option<ValueId> {
        self.take(id, "", op_type)?.input(0)
    }

    fn operands(&mut self, id: ValueId, op_type: &str) -> Option<(ValueId, ValueId)> {
        let node = self.take(id, "", op_type)?;
        node.input(0).zip(node.input(1))
    }

    /// The value behind any Reshapes.
    fn unshaped(&mut self, id: ValueId) -> ValueId {
        self.operand(id, "Reshape").map_or(id, |source| self.unshaped(source))
    }

    /// The value behind a Cast from 16 bits to fp32, if there is one.
    fn before_widening(&mut self, id: ValueId) -> ValueId {
        let graph = self.graph;
        let widens = |node: &Node<'_>| {
            node.is("", "Cast")
                && graph[id].dtype == DataType::F32
                && node.input(0).is_some_and(|from| graph[from].dtype.is_half())
        };
        self.take_if(id, widens).and_then(|cast| cast.input(0)).unwrap_or(id)
    }

    fn norm(&mut self, last: &Node<'_>) -> Option<Norm> {
        let loose = !last.is(MICROSOFT_DOMAIN, "GatedRMSNorm");
        let (node, shaped_z) = if loose {
            let product = last.input(0).filter(|&id| last.is("", "Cast") && self.graph[id].dtype == DataType::F32)?;
            let (normed, activated) = self.operands(product, "Mul")?;
            let (z, factor) = self.operands(activated, "Mul")?;
            self.operand(factor, "Sigmoid").filter(|&source| source == z)?;
            let normed = self.before_widening(normed);
            (self.take_if(normed, |node| node.is_rms_norm())?, self.before_widening(z))
        } else {
            (last, last.input(2)?)
        };
        let epsilon = Attributes::of(node).float("epsilon", 1e-5).ok()?;
        Some(Norm { input: node.input(0)?, gain: node.input(1)?, z: self.unshaped(shaped_z), shaped_z, epsilon, loose })
    }

    fn divided(&mut self, id: ValueId) -> Option<[ValueId; 2]> {
        let quotient = self.unshaped(id);
        let (source, length) = self.operands(quotient, "Div")?;
        let squares = self.operand(length, "Sqrt")?;
        (self.operand(squares, "ReduceSumSquare")? == source).then_some([source, squares])
    }

    fn loose_gates(&mut self, decay: ValueId, beta: ValueId) -> Option<Gates> {
        let product = self.operand(decay, "Cast").unwrap_or(decay);
        let (rate, soft) = self.operands(product, "Mul")?;
        let sum = self.operand(soft, "Softplus")?;
        let (a, bias) = self.operands(sum, "Add")?;
        // ONNX Runtime folds what it has kernels for.
        let log_rate = self.graph[rate].constant.is_none();
        let rate = if log_rate { self.operand(rate, "Neg").and_then(|id| self.operand(id, "Exp"))? } else { rate };
        let [a, rate, bias] = [a, rate, bias].map(|id| self.before_widening(id));
        Some(Gates { a, b: self.operand(beta, "Sigmoid")?, rate, bias, log_rate, math: self.graph[product].dtype })
    }

    /// Also gives its present.
    fn convolution(&mut self, id: ValueId) -> Option<(Convolution, Option<ValueId>)> {
        let transpose = self.take(id, "", "Transpose")?;
        let node = self.take(transpose.input(0)?, MICROSOFT_DOMAIN, "CausalConvWithState")?;
        let attributes = Attributes::of(node);
        let ordinary = Attributes::of(transpose).ints("perm").ok()? == Some(&[0, 2, 1])
            && attributes.string("activation", "none").ok()? != "none"
            && attributes.int("dilation", 1).ok()? == 1
            && !attributes.switch("channels_last", false).ok()?;
        let found = Convolution {
            input: node.input(0)?,
            filters: node.input(1)?,
            bias: node.input(2),
            past: node.input(PAST)?,
        };
        ordinary.then_some((found, node.output(1)))
    }
}
