//! Typed nodes: what the compiler makes of a model's operators, and what only it makes.
//!
//! A typed node is a struct whose fields name its operands and its settings. [`Node::from_typed`] derives the lists of
//! inputs and outputs from it, so no code knows an operand by its place in those lists.

mod attention;
mod batch;
mod delta;
mod experts;
mod linear;
mod paged;
mod rotary;
mod small;

use std::fmt::Debug;

pub use attention::{
    Attention, AttentionOperands, AttentionSettings, CacheLength, CacheView, ExactKeys, Lengths, QuantizedCache,
    RecentRows, ScoresOutput,
};
pub use batch::{Batching, Capture, CheckedSequences, Ragged, Sequences};
pub use delta::{
    Commit, Convolution, ConvolutionLayout, Delta, DeltaForm, DeltaLayer, DeltaSettings, GatedNorm, Gates, UnitLength,
};
pub use experts::{ExpertActivation, Experts, ExpertsForm, Mlp, Projection, SharedExpert, Weighting};
pub use linear::{Activation, Linear, LinearNode, LinearPart, Lookup, Norm, WeightFormat};
pub use paged::{BlockLayout, PagedCache, PagedInputs, PagedLengths, Pages, TableCheck, WorkLists};
pub use rotary::{CheckPositions, Rotary, RotaryKind, Sections};
pub use small::{Choose, MaskSum, OutputGate, ReducedAxes};

use crate::{INTERNAL_DOMAIN, Node, ValueId};

/// What a typed node tells the graph about itself.
pub trait Operator: Clone + Debug {
    /// Its name in messages, profiles and `nibble inspect`.
    fn op_type(&self) -> &'static str;
    /// The values that a step reads. Weights that the operator loads itself are not among them.
    fn inputs(&self) -> Vec<Option<ValueId>>;
    /// The values that it computes, the main one first.
    fn outputs(&self) -> Vec<Option<ValueId>>;
}

/// An [`Operator`] that is a case of [`Typed`].
pub trait Case: Operator + Into<Typed> {
    fn within(typed: &Typed) -> Option<&Self>;
}

macro_rules! typed_nodes {
    ($($name:ident,)*) => {
        /// Any typed node.
        #[derive(Clone, Debug)]
        pub enum Typed {
            $($name(Box<$name>),)*
        }

        $(
            impl From<$name> for Typed {
                fn from(node: $name) -> Self {
                    Self::$name(Box::new(node))
                }
            }

            impl Case for $name {
                fn within(typed: &Typed) -> Option<&Self> {
                    if let Typed::$name(node) = typed { Some(node) } else { None }
                }
            }
        )*
    };
}

typed_nodes! {
    Attention,
    CheckPositions,
    Choose,
    Commit,
    Convolution,
    Delta,
    DeltaLayer,
    Experts,
    Lengths,
    LinearNode,
    Lookup,
    MaskSum,
    OutputGate,
    PagedLengths,
    Rotary,
    Sequences,
}

impl Node<'_> {
    /// To change a typed node, make a new one: its lists of inputs and outputs do not follow later edits.
    pub fn from_typed(name: impl Into<String>, typed: impl Case) -> Self {
        let bare = Self::new(name, INTERNAL_DOMAIN, typed.op_type(), [], []);
        Self { inputs: typed.inputs(), outputs: typed.outputs(), typed: Some(typed.into()), ..bare }
    }

    /// Its description, if it is a typed node of this kind.
    pub fn as_typed<T: Case>(&self) -> Option<&T> {
        T::within(self.typed.as_ref()?)
    }
}

/// Lists operands for [`Operator`]. Each is a `ValueId` or an optional one.
macro_rules! operands {
    ($($operand:expr),* $(,)?) => {
        vec![$(Option::<$crate::ValueId>::from($operand)),*]
    };
}
use operands;
