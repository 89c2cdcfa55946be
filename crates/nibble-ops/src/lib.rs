//! Operators. Each validates its node at load and, for given input shapes, returns launches as data.

mod call;
mod op;
mod planner;
mod target;
mod tensor;

pub use call::{Arg, Call, Check};
pub use op::Op;
pub use planner::{NodePlan, Planner};
pub use target::Target;
pub use tensor::{Buffer, Place, Tensor};

pub struct WeightStore;
