//! Operators. Each validates its node at load and, for given input shapes, returns launches as data.

mod ahead;
mod attention;
mod call;
mod dequantize;
mod elementwise;
mod gather;
mod generators;
mod group;
mod hybrid;
mod known;
mod layer_norm;
mod layout;
mod linear;
mod matmul;
mod matmul_nbits;
mod norm;
mod op;
mod planner;
mod reduce;
mod registry;
mod rotary;
mod slicing;
mod store;
mod strided;
mod target;
mod tensor;
mod types;
mod views;

pub use call::{Arg, Call, Check};
pub use op::Op;
pub use planner::{NodePlan, Planner};
pub use registry::{check, parse, prepare};
pub use store::WeightStore;
pub use target::{GemmMode, Target};
pub use tensor::{Buffer, Place, Tensor};
pub(crate) use types::c_type;
