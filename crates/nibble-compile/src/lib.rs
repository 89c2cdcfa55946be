//! The compiler: every rewrite between a model's operators and the nodes that run. It knows no device.
//!
//! `passes.rs` lists the passes in their order, and `site.rs` is the matcher that they are written with.

mod attention;
mod checks;
mod constants;
mod experts;
mod general;
mod hybrid;
mod linear;
mod links;
mod passes;
mod site;
#[cfg(test)]
mod tests;

pub use passes::{Options, compile};
