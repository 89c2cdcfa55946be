//! Refuses tensors that the caller has put in one memory, unless the step is right all the same.
//!
//! That is so if they are only read; if the input has been read for the last time before the output is first written;
//! or if a node says that it updates the one into the other in place, as attention does with its cache.

use anyhow::{Result, bail};

use crate::binding::Step;
use crate::layout::Home;

/// `order` is working space.
pub(crate) fn check(step: Step<'_>, order: &mut Vec<usize>) -> Result<()> {
    let (starts, bytes) = (&step.addresses.arguments, &step.addresses.bytes);
    order.clear();
    order.extend((0..starts.len()).filter(|&index| bytes[index] > 0));
    order.sort_unstable_by_key(|&index| starts[index]);
    for (place, &low) in order.iter().enumerate() {
        let end = starts[low].saturating_add(bytes[low] as u64);
        for &high in order[place + 1..].iter().take_while(|&&high| starts[high] < end) {
            // Inputs are numbered before outputs.
            check_pair(step, low.min(high), low.max(high))?;
        }
    }
    Ok(())
}

fn check_pair(step: Step<'_>, first: usize, output: usize) -> Result<()> {
    let Step { model, plan, addresses, .. } = step;
    let (layout, inputs) = (&plan.layout, model.inputs.len());
    let (first_name, name) = (&model.argument_names[first], &model.argument_names[output]);
    if first >= inputs {
        bail!("the outputs '{first_name}' and '{name}' overlap in memory: bind them to separate buffers");
    }
    // A paged cache may be an input alone, which is updated where it lies.
    let is_updated = |index: usize| index < inputs && layout.uses[index].iter().any(|used| used.written);
    if is_updated(first) || is_updated(output) {
        bail!("the tensors '{first_name}' and '{name}' overlap in memory, and one is updated: give each a buffer");
    }
    let (Some(last_read), Some(write)) = (layout.uses[first].last(), layout.uses[output].first()) else {
        return Ok(());
    };
    if output < inputs || last_read.launch < write.launch {
        return Ok(());
    }
    let in_place = plan.nodes[write.node].in_place.iter().any(|&(past, present)| {
        (layout.home(past.buffer), layout.home(present.buffer)) == (Home::Caller(first), Home::Caller(output))
            && addresses.at(past, layout) == addresses.at(present, layout)
    });
    if in_place && last_read.node == write.node {
        return Ok(());
    }
    let (writer, reader) = (&model.nodes[write.node].label, &model.nodes[last_read.node].label);
    let when =
        if write.node == last_read.node { "while that is read".into() } else { format!("before {reader} reads it") };
    bail!(
        "{writer}: the tensor '{name}' would overwrite the tensor '{first_name}' {when}: bind them to separate buffers"
    )
}
