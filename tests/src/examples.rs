//! The examples' own rule and kernel, which the suite runs on every backend.

#[path = "../../crates/cubestep/examples/gated_delta/delta_rule/mod.rs"]
pub mod delta_rule;
#[path = "../../crates/cubestep/examples/lion/rule.rs"]
pub mod lion;
