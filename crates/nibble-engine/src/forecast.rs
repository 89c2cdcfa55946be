//! The steps that a decoder is likely to be given, so that their kernels can be compiled before they come.
//!
//! Only planning says which kernels a shape takes, so a ladder of shapes is planned. A wrong guess costs nothing but
//! time in the background: a shape that does not plan is passed over, and one that is missed compiles when it comes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nibble_device::background;
use nibble_device::cache::compilations;
use nibble_device::table::{cores, parallel_map};
use nibble_ops::{Call, Target};
use rustc_hash::FxHashSet;

use crate::compiler::Compiler;
use crate::merging;
use crate::model::Model;
use crate::plan::{self, PlanKey};

const TOKEN_INPUTS: [&str; 2] = ["input_ids", "inputs_embeds"];
const MOST_TOKENS: usize = 16384;
/// Up to this many tokens, a step has few kernels to choose from.
const SHORT_STEP: usize = 64;
/// Up to this many, it may be the one-kernel step, whose plan takes longest.
const SMALL_STEP: usize = 8;
/// Of a paged cache, as onnxruntime-genai's builder sets it by default.
const BLOCK_TOKENS: usize = 256;
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// The thread that plans the likely steps and hands their kernels to the compiler. Dropping it calls both off.
pub(crate) struct Forecast {
    compiler: Arc<Compiler>,
    cancelled: Arc<AtomicBool>,
    stand_in_target: Option<Target>,
    thread: Option<JoinHandle<()>>,
    /// `None` if the model is no decoder.
    head_size: Option<usize>,
}

impl Forecast {
    /// Returns once the kernels that a load waits for are there.
    pub fn start(compiler: &Arc<Compiler>, model: &Arc<Model>, target: &Target, stand_ins: bool) -> Result<Self> {
        let stand_in_target = stand_ins.then(|| Target { stand_ins, ..target.clone() });
        let (cancelled, head_size) = (Arc::default(), head_size(model, target));
        let mut forecast = Self { compiler: compiler.clone(), cancelled, stand_in_target, thread: None, head_size };
        let Some(head_size) = head_size else { return Ok(forecast) };
        let (compiled_before, _) = compilations();
        // Without the thread, steps compile what they need.
        forecast.thread = background::spawn("nibble-forecast", forecast.job(model, target, head_size)).ok();
        compiler.compile(&persistent_calls(model, target, head_size))?;
        forecast.await_disk(compiled_before);
        Ok(forecast)
    }

    fn job(&self, model: &Arc<Model>, target: &Target, head_size: usize) -> impl FnOnce() + use<> {
        let (compiler, model, target) = (self.compiler.clone(), model.clone(), target.clone());
        let (cancelled, stand_in_target) = (self.cancelled.clone(), self.stand_in_target.clone());
        move || {
            background::lower_priority();
            let steps = steps(&target, stand_in_target.as_ref());
            for some in steps.chunks(2 * cores()).take_while(|_| !cancelled.load(Ordering::Relaxed)) {
                let planned = parallel_map(some, |&(target, step)| calls(&model, target, step, head_size));
                compiler.compile_later(planned.into_iter().flatten());
            }
        }
    }

    /// A step that fetches a kernel from the disk is held up for milliseconds. So the load waits for the forecast, for as
    /// long as that has compiled nothing, and [`LONGEST_WAIT`] at most.
    fn await_disk(&self, compiled_before: usize) {
        let deadline = Instant::now() + LONGEST_WAIT;
        let is_over = || self.thread.as_ref().is_none_or(JoinHandle::is_finished) && self.compiler.is_idle();
        while !is_over() && compilations().0 == compiled_before && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Shapes whose plans give the first steps a start: a prompt, and each of the smallest steps. Those take less time
    /// than a whole plan, and a plan with as many tokens leaves only attention to be planned again.
    pub fn first_keys(&self, model: &Model) -> Vec<PlanKey> {
        let sizes = (1..=SMALL_STEP).flat_map(|batch| (1..=SMALL_STEP / batch).map(move |tokens| (batch, tokens)));
        let steps = sizes.chain([(1, 32)]).map(|(batch, tokens)| Step { batch, tokens, capacity: 256 });
        steps.filter_map(|step| key(model, step, self.head_size?)).collect()
    }

    /// Has these calls' kernels compiled too, if they were not foreseen.
    pub fn add(&self, calls: Vec<Call>) {
        self.compiler.compile_later(calls);
    }

    /// The target that plans with [stand-ins](crate::stand_ins), if those are among its kernels.
    pub fn stand_in_target(&self) -> Option<&Target> {
        self.stand_in_target.as_ref()
    }
}

impl Drop for Forecast {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
        // It holds the model, whose weights must be freed with the session. A panic in it only ended the forecast.
        let _ = self.thread.take().map(JoinHandle::join);
        self.compiler.drop_backlog();
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Step {
    batch: usize,
    tokens: usize,
    /// The rows of a cache, and the width of the mask.
    capacity: usize,
}

impl Step {
    fn prefill(batch: usize, tokens: usize) -> Self {
        Self { batch, tokens, capacity: tokens + 256 }
    }
}

/// The likely steps, the likeliest first.
fn steps<'a>(target: &'a Target, stand_in_target: Option<&'a Target>) -> Vec<(&'a Target, Step)> {
    // No step can do without the first two kinds, so they come before the quickest tiles of long prompts.
    let long = [512, 128].map(|tokens| (stand_in_target.unwrap_or(target), Step::prefill(1, tokens)));
    let (short, rest): (Vec<_>, Vec<_>) = ladder().into_iter().partition(|step| step.batch * step.tokens <= SHORT_STEP);
    long.into_iter().chain(short.into_iter().chain(rest).map(|step| (target, step))).collect()
}

/// The one-kernel steps of single tokens. Each takes seconds to compile, which no step should wait for.
fn persistent_calls(model: &Model, target: &Target, head_size: usize) -> Vec<Call> {
    let batches: &[usize] = if target.persistent { &[1, 4, 8] } else { &[] };
    let of_batch = |&batch: &usize| calls(model, target, Step { batch, tokens: 1, capacity: 256 }, head_size);
    parallel_map(batches, of_batch).into_iter().flatten().filter(nibble_ops::is_persistent).collect()
}

/// One for each of the step's kernels; none if it does not plan.
fn calls(model: &Model, target: &Target, step: Step, head_size: usize) -> Vec<Call> {
    let drafts = key(model, step, head_size).and_then(|key| plan::drafts(model, &key, target).ok());
    let mut calls = drafts.map_or_else(Vec::new, |drafts| merging::calls(model, target, drafts));
    let mut kernels = FxHashSet::default();
    calls.retain(|call| kernels.insert(call.kernel.clone()));
    calls
}

/// Of a decoder. Exports leave a cache's last axis symbolic, and only the right size plans.
fn head_size(model: &Model, target: &Target) -> Option<usize> {
    model.argument_names[..model.inputs.len()].iter().find(|name| TOKEN_INPUTS.contains(&name.as_str()))?;
    let first = Step { batch: 1, tokens: 1, capacity: 256 };
    (8..=512)
        .step_by(8)
        .find(|&size| key(model, first, size).is_some_and(|key| plan::drafts(model, &key, target).is_ok()))
}

/// Products choose their kernels by the step's tokens in all, and attention by those of a sequence and by the batch.
fn ladder() -> Vec<Step> {
    let prefill = Step::prefill;
    let decode = |batch, capacity| Step { batch, tokens: 1, capacity };
    let doublings = |most: usize| (0..=most.ilog2()).map(|power| 1 << power);
    let mut steps = vec![decode(1, 256)];
    steps.extend([32, 128, 512, 2048].map(|tokens| prefill(1, tokens)));
    steps.extend(doublings(64).map(|batch| decode(batch, 256)));
    // A tile's best size changes wherever one more tile would start a new wave of blocks, so the rungs get close.
    for rungs_a_doubling in [1, 4, 16] {
        let rungs = |low: usize| (low + 1..=2 * low).rev().step_by(low.div_ceil(rungs_a_doubling));
        steps.extend(doublings(MOST_TOKENS / 2).flat_map(rungs).map(|tokens| prefill(1, tokens)));
        steps.extend(doublings(32).flat_map(rungs).map(|batch| decode(batch, 4096)));
        steps.extend([2, 8, 32].into_iter().flat_map(|batch| [4, 16, 64, 256].map(|tokens| prefill(batch, tokens))));
    }
    // Tiles are multiples of 32 tokens, so below this no choice is missed.
    steps.extend((32..=4096).step_by(32).map(|tokens| prefill(1, tokens)));
    let mut distinct = Vec::new();
    steps.into_iter().for_each(|step| distinct.extend((!distinct.contains(&step)).then_some(step)));
    distinct
}

/// Whether the step is a prompt of more than [`SHORT_STEP`] tokens in all.
pub(crate) fn is_long_prompt(model: &Model, key: &PlanKey) -> bool {
    prompt_tokens(model, key).is_some_and(|tokens| tokens > SHORT_STEP)
}

/// The step's tokens in all, if a sequence has more than one.
fn prompt_tokens(model: &Model, key: &PlanKey) -> Option<usize> {
    match key.inputs(model).zip(&model.argument_names).find(|(_, name)| TOKEN_INPUTS.contains(&name.as_str()))? {
        ((&[batch, tokens @ 2..=usize::MAX, ..], _), _) => Some(batch * tokens),
        _ => None,
    }
}

/// After a prompt, the shapes of a step of one token for each sequence, as far as they can be told.
pub(crate) fn after_prompt(model: &Model, key: &PlanKey) -> Option<PlanKey> {
    let mut next = prompt_tokens(model, key).map(|_| PlanKey::default())?;
    for ((shape, elements), name) in key.inputs(model).zip(&model.argument_names) {
        let mut shape = shape.to_vec();
        match (name.as_str(), &mut shape[..]) {
            ("input_ids" | "inputs_embeds", [_, tokens, ..]) | ("position_ids", [.., tokens])
                if elements.is_empty() =>
            {
                *tokens = 1;
            }
            _ => {}
        }
        next.push_shape(&shape);
        next.push_elements(elements.iter().map(|&element| element as i64));
    }
    Some(next)
}

/// Fills in the inputs' symbolic axes by their names and places.
fn key(model: &Model, step: Step, head_size: usize) -> Option<PlanKey> {
    let mut key = PlanKey::default();
    for (input, name) in model.inputs.iter().zip(&model.argument_names) {
        let declared = input.declared_shape.as_ref()?;
        let Step { batch, tokens, capacity } = step;
        let guess = |axis: usize| match (name.as_str(), declared.len(), axis) {
            ("position_ids", 3, _) => [3, batch, tokens][axis],
            ("input_ids" | "position_ids", 1, _) => batch * tokens,
            (_, _, 0) => batch + usize::from(name.starts_with("cumulative")),
            ("input_ids" | "inputs_embeds" | "position_ids", _, 1) => tokens,
            (_, 4, 3) => head_size,
            (_, 4, 1) => BLOCK_TOKENS,
            _ => capacity,
        };
        let shape: Vec<_> =
            declared.iter().enumerate().map(|(axis, size)| size.unwrap_or_else(|| guess(axis))).collect();
        key.push_shape(&shape);
        if input.known {
            // Such an input is a length, paged attention's bounds, or the number of logits to keep.
            let element = |index| match (name.as_str(), index) {
                ("attention_metadata", 0) => tokens,
                ("attention_metadata", _) => 0,
                _ if name.contains("length") => capacity,
                _ => 1,
            };
            key.push_elements((0..shape.iter().product()).map(|index: usize| element(index) as i64));
        }
    }
    Some(key)
}
