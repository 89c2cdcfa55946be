//! The native half of `onnxruntime_ep_nibble.Model`. JSON goes in and out, and `_model.py` gives it types.
//!
//! All work is done without the GIL, and in short calls, between which Python handles Ctrl-C.

mod engine;
mod libraries;

use std::path::PathBuf;

use engine::Engine;
use nibble_generate::observer::{self, Observer};
use nibble_generate::runtime::Setting;
use nibble_generate::{Compression, DraftSource, Limits, Model, Speculation};
use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// Warnings, until Python fetches them. They come from any thread, which may not wait for the GIL.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl Observer for Collector {
    /// The program has found the model, so what is left to note is that it cannot be batched continuously.
    fn note(&self, message: &str) {
        self.warn(message);
    }

    fn warn(&self, message: &str) {
        WARNINGS.lock().push(message.into());
    }
}

#[pyfunction]
fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock())
}

fn failure(error: anyhow::Error) -> PyErr {
    PyRuntimeError::new_err(format!("{error:#}"))
}

fn bad_value(error: anyhow::Error) -> PyErr {
    PyValueError::new_err(format!("{error:#}"))
}

#[pyclass(frozen, name = "Engine")]
struct PyEngine(Engine);

#[pymethods]
impl PyEngine {
    /// `libraries` are ONNX Runtime and the plugin, and `limits` the batch, the context and the cache's tokens.
    /// `speculation` is the drafter and the number of drafts, and `cache` has the fields of a `Compression`.
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of Python's constructor, in groups")]
    fn new(
        python: Python<'_>,
        model: PathBuf,
        libraries: (PathBuf, PathBuf),
        device: usize,
        options: Vec<(String, String)>,
        limits: (usize, Option<usize>, Option<usize>),
        speculation: (Option<PathBuf>, Option<usize>),
        cache: ([Option<String>; 3], Option<usize>, Option<usize>),
    ) -> PyResult<Self> {
        let [kv, keys, values] = cache.0.map(|name| name.map(|name| name.parse()).transpose().map_err(bad_value));
        let compression = Compression { kv: kv?, keys: keys?, values: values?, recent: cache.1, q8_edges: cache.2 };
        let options: Vec<_> = options.into_iter().map(|(key, value)| Setting { key, value }).collect();
        let limits = Limits { batch: limits.0, context: limits.1, cache_tokens: limits.2, ..Limits::DEFAULT };
        let open = || {
            let (runtime, plugin) = libraries::load(&libraries.0, &libraries.1, device)?;
            let source = speculation.0.as_deref().map(DraftSource::named).transpose()?;
            let speculation = source.map(|source| Speculation { source, drafts: speculation.1 });
            let mut notices = Vec::new();
            let model = compression.apply(Model::open(&model)?, &mut notices)?;
            WARNINGS.lock().extend(notices);
            Engine::open(runtime, &plugin, model, &options, limits, speculation)
        };
        python.allow_threads(open).map(Self).map_err(failure)
    }

    /// Queues the answers to one row, for the call with this number. Returns how many they are.
    fn add(&self, python: Python<'_>, call: u64, row: &str, raw: bool, scores: bool) -> PyResult<usize> {
        python.allow_threads(|| self.0.add(call, row, raw, scores)).map_err(bad_value)
    }

    /// Runs the model for a moment, and returns the call's news as JSON.
    fn poll(&self, python: Python<'_>, call: u64, streams: bool) -> PyResult<String> {
        python.allow_threads(|| self.0.poll(call, streams)).map_err(failure)
    }

    /// Drops what the call has under way.
    fn end(&self, python: Python<'_>, call: u64) {
        python.allow_threads(|| self.0.end(call));
    }

    fn statistics(&self, python: Python<'_>) -> PyResult<String> {
        python.allow_threads(|| self.0.statistics()).map_err(failure)
    }

    /// Frees the model and its cache.
    fn close(&self, python: Python<'_>) {
        python.allow_threads(|| self.0.close());
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    observer::set(Collector);
    module.add_class::<PyEngine>()?;
    module.add_function(wrap_pyfunction!(take_warnings, module)?)
}
