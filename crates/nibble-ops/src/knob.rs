//! Temporary tuning overrides.

pub(crate) fn knob(name: &str, default: usize) -> usize {
    std::env::var(format!("KNOB_{name}")).map_or(default, |value| value.parse().unwrap())
}
