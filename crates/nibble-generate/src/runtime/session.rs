//! A model loaded on one provider, and the two ways to run it.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow};
use nibble_onnx::paging::Rewritten;
use ort::AsPointer;
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::session::{IoBinding, RunOptions};
use ort::value::DynTensor;

use super::{Location, Plugin, Runtime, Setting, Stats, Tensor, call, log, tensor};
use crate::config::MtpConfig;
use crate::model::Model;
use crate::observer;

const TAG_OPTION: &str = "session_tag";
const DATA_FOLDER: &str = "session.model_external_initializers_file_folder_path";

/// A handle: clones share the loaded model, which lives as long as any of them.
#[derive(Clone)]
pub struct Session {
    pub model: Arc<Model>,
    pub host: Location,
    /// For the cache.
    pub device: Location,
    /// For token ids, mask and logits.
    pub exchange: Location,
    /// The plugin, and its number for this session.
    plugin: Option<(Plugin, u64)>,
    inner: Arc<ort::session::Session>,
    /// Of the model's embedding graph.
    embedder: Option<Arc<ort::session::Session>>,
}

impl Session {
    /// On Nibble alone: a node that it declines is an error.
    pub fn nibble(runtime: &Runtime, plugin: &Plugin, model: &Arc<Model>, options: &[Setting]) -> Result<Self> {
        Self::rewritten(runtime, plugin, model, None, options)
    }

    /// The same, with `graph` in place of the model's file, whose external data it shares.
    pub(crate) fn rewritten(
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        graph: Option<&Rewritten>,
        options: &[Setting],
    ) -> Result<Self> {
        let device = plugin.device();
        // The `ort` crate drops options whose keys lack the provider's name.
        let provider = device.ep()?;
        let tag = plugin.knows_tags().then(|| session_tag(options));
        let options = options.iter().map(|option| (&*option.key, &option.value)).filter(|(key, _)| *key != TAG_OPTION);
        let options = options.chain(tag.iter().map(|tag| (TAG_OPTION, tag)));
        let options: Vec<_> = options.map(|(key, value)| (format!("{provider}.{key}"), value.clone())).collect();
        let builder = builder(runtime)?.with_disable_cpu_fallback().map_err(log::explain)?;
        let builder = builder.with_devices([plugin.device()], Some(&options)).map_err(log::explain)?;
        let load = || Self::load(runtime, builder, model, graph, Some(device.memory_info(false)));
        let explain = |error| match tag.as_ref().and_then(|tag| plugin.declined(tag)) {
            Some(nodes) => anyhow!("Nibble cannot run these nodes of {}: {nodes}", model.file.path().display()),
            None => error,
        };
        let mut session = log::quiet_on_failure(load).map_err(explain)?;
        let own = plugin.stats()?.into_iter().rfind(|stats| stats.session_tag == tag);
        let own = own.context("the plugin did not take the model")?;
        session.device.is_emulated = own.device_name().starts_with("emulator");
        session.exchange = session.device.clone();
        session.plugin = Some((plugin.clone(), own.session));
        Ok(session)
    }

    /// On ONNX Runtime's CPU provider. `options` are session configuration entries.
    pub fn cpu(runtime: &Runtime, model: &Arc<Model>, options: &[Setting]) -> Result<Self> {
        Self::load(runtime, configure(cpu_builder(runtime)?, options)?, model, None, None)
    }

    /// On ONNX Runtime's CUDA provider. An option whose key holds a dot is a session configuration entry.
    pub fn cuda(runtime: &Runtime, plugin: &Plugin, model: &Arc<Model>, options: &[Setting]) -> Result<Self> {
        let ordinal = plugin.device().memory_info(false).device_id();
        let (entries, mut options): (Vec<_>, Vec<_>) = options.iter().cloned().partition(|o| o.key.contains('.'));
        options.push(Setting { key: "device_id".into(), value: ordinal.to_string() });
        // That provider leaves shape arithmetic to the CPU, and warns about it.
        let builder = builder(runtime)?.with_log_level(ort::logging::LogLevel::Error).map_err(log::explain)?;
        let mut builder = configure(builder, &entries)?;
        append_cuda(&mut builder, &options).context(
            "cannot start ONNX Runtime's CUDA provider, which needs --ort to name the library of onnxruntime-gpu, \
             and CUDA and cuDNN on LD_LIBRARY_PATH",
        )?;
        let memory = MemoryInfo::new(AllocationDevice::CUDA, ordinal, AllocatorType::Device, MemoryType::Default)?;
        Self::load(runtime, builder, model, None, Some(memory))
    }

    fn load(
        runtime: &Runtime,
        mut builder: SessionBuilder,
        model: &Arc<Model>,
        graph: Option<&Rewritten>,
        gpu: Option<MemoryInfo>,
    ) -> Result<Self> {
        let (path, _busy) = (model.file.path(), observer::busy("loading the model"));
        crate::hub::unshare(path);
        // Only the MTP drafter reads the hidden states, and it brings its own graph.
        let unread = model.config.mtp.as_ref().map(MtpConfig::model_hidden);
        let edited = if graph.is_none() { model.file.edited(unread)? } else { None };
        let inner = match graph.or(edited.as_ref()) {
            Some(graph) => {
                let folder = graph.data_folder.to_str().context("the model's path is not UTF-8")?;
                let mut builder = builder.with_config_entry(DATA_FOLDER, folder).map_err(log::explain)?;
                builder.commit_from_memory(&graph.bytes).map_err(log::explain)
            }
            None => builder.commit_from_file(path).map_err(log::explain),
        };
        let inner = inner.with_context(|| format!("cannot load {}", path.display()))?;
        let host = Location::new(&runtime.environment, Allocator::default());
        let device = match gpu {
            Some(memory) => Location::new(&runtime.environment, Allocator::new(&inner, memory)?),
            None => host.clone(),
        };
        let embedder = model.embedding.as_ref().map(|embedding| load_embedder(runtime, embedding.file.path()));
        let (inner, embedder) = (Arc::new(inner), embedder.transpose()?.map(Arc::new));
        Ok(Self { model: model.clone(), exchange: host.clone(), host, device, plugin: None, inner, embedder })
    }

    pub fn is_nibble(&self) -> bool {
        self.plugin.is_some()
    }

    /// The plugin's number for it.
    pub(super) fn number(&self) -> Result<u64> {
        self.plugin.as_ref().map(|(_, id)| *id).context("the session is not Nibble's")
    }

    pub fn stats(&self) -> Result<Stats> {
        let (plugin, id) = self.plugin.as_ref().context("only Nibble keeps statistics")?;
        plugin.stats()?.into_iter().find(|stats| stats.session == *id).context("the session has no statistics")
    }

    pub fn binding(&self) -> Result<Binding> {
        Ok(Binding { inner: self.inner.create_binding()?, session: self.inner.clone(), held: HashMap::new() })
    }

    /// A plain `Run`: ONNX Runtime allocates the outputs, on the host.
    pub fn run(&self, inputs: &[(&str, &Tensor)], outputs: &[&str]) -> Result<Vec<Tensor>> {
        self.run_on(&self.inner, inputs, outputs)
    }

    /// The outputs of the model's [embedding](Model::embedding) for `[batch, tokens]` ids, on the host. None if the
    /// model has no such graph.
    pub fn embed(&self, ids: &[u32], batch: usize) -> Result<Vec<Tensor>> {
        let Some((embedding, embedder)) = self.model.embedding.as_ref().zip(self.embedder.as_ref()) else {
            return Ok(Vec::new());
        };
        let tokens = self.host.allocate(embedding.ids.dtype, &[batch, ids.len() / batch])?;
        tokens.write_integers(ids.iter().map(|&id| id as usize))?;
        let features = embedding.features.iter().map(|(port, shape)| self.host.allocate(port.dtype, shape));
        let features = features.collect::<Result<Vec<_>>>()?;
        let names = embedding.features.iter().map(|(port, _)| port.name.as_str());
        let inputs: Vec<_> = names.zip(&features).chain([(embedding.ids.name.as_str(), &tokens)]).collect();
        let outputs: Vec<_> = embedding.outputs.iter().map(|(name, _)| name.as_str()).collect();
        self.run_on(embedder, &inputs, &outputs).context("cannot embed the tokens")
    }

    fn run_on(
        &self,
        session: &ort::session::Session,
        inputs: &[(&str, &Tensor)],
        outputs: &[&str],
    ) -> Result<Vec<Tensor>> {
        let input_names = CStrings::new(inputs.iter().map(|input| input.0))?;
        let output_names = CStrings::new(outputs.iter().copied())?;
        let values: Vec<_> = inputs.iter().map(|input| input.1.ptr()).collect();
        let mut results = vec![ptr::null_mut(); outputs.len()];
        // SAFETY: each array has the stated length and outlives the call.
        unsafe {
            call!(Run(
                session.ptr().cast_mut(),
                ptr::null(),
                input_names.pointers.as_ptr(),
                values.as_ptr(),
                values.len(),
                output_names.pointers.as_ptr(),
                results.len(),
                results.as_mut_ptr(),
            ))
        }
        .map_err(log::explain)?;
        let adopt = |result| {
            let result = NonNull::new(result).context("an output is missing")?;
            // SAFETY: the value is ours to release, and a model's signature holds only tensors.
            let value = unsafe { DynTensor::from_ptr(result, Some(session.allocator())) };
            let shape: Vec<usize> = value.shape().iter().map(|&size| size as usize).collect();
            let dtype = tensor::data_type(value.dtype().tensor_type().context("an output is not a tensor")?)?;
            Ok(self.host.adopt(value, dtype, &shape))
        };
        results.into_iter().map(adopt).collect()
    }
}

/// Tensors bound to a session's inputs and outputs.
pub struct Binding {
    inner: IoBinding,
    held: HashMap<String, Tensor>,
    session: Arc<ort::session::Session>,
}

impl Binding {
    /// ONNX Runtime copies a host tensor to a GPU now, and not again at each run.
    pub fn input(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        // SAFETY: the binding holds the tensor for as long as it is bound.
        unsafe { call!(BindInput(self.inner.ptr_mut(), CString::new(name)?.as_ptr(), tensor.ptr())) }?;
        self.held.insert(name.into(), tensor.clone());
        Ok(())
    }

    pub fn output(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        // SAFETY: the binding holds the tensor for as long as it is bound.
        unsafe { call!(BindOutput(self.inner.ptr_mut(), CString::new(name)?.as_ptr(), tensor.ptr())) }?;
        self.held.insert(name.into(), tensor.clone());
        Ok(())
    }

    /// Waits for the copies that binding host tensors started.
    pub fn synchronize_inputs(&self) -> Result<()> {
        Ok(self.inner.synchronize_inputs()?)
    }

    /// Waits for queued runs, and reports their faults.
    pub(crate) fn synchronize_outputs(&self) -> Result<()> {
        self.inner.synchronize_outputs().map_err(log::explain)
    }

    /// Returns when the outputs are complete.
    pub fn run(&self) -> Result<()> {
        self.run_with(None)
    }

    /// Only on Nibble.
    pub(crate) fn run_as(&self, mode: RunMode) -> Result<()> {
        let mut options = RunOptions::new()?;
        let (key, value) = match mode {
            RunMode::Queued { keep } => {
                options.set("nibble.keep", keep.to_string())?;
                ("disable_synchronize_execution_providers", "1")
            }
            RunMode::PrepareKernels => ("nibble.prepare", "kernels"),
            RunMode::PrepareGraph => ("nibble.prepare", "graph"),
        };
        options.set(key, value)?;
        self.run_with(Some(&options))
    }

    fn run_with(&self, options: Option<&RunOptions>) -> Result<()> {
        let options = options.map_or(ptr::null(), RunOptions::ptr);
        // SAFETY: the binding belongs to this session, and its tensors are alive. The device frees them in the order of
        // its queue, so a run that is still queued keeps them.
        unsafe { call!(RunWithBinding(self.session.ptr().cast_mut(), options, self.inner.ptr())) }.map_err(log::explain)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum RunMode {
    /// Returns once the step is in the device's queue. The plugin keeps its tensors' shapes and addresses under this id.
    Queued { keep: c_int },
    /// Starts compiling the step's kernels, and runs nothing.
    PrepareKernels,
    /// Makes a plan and a graph that the step's shapes keep, and runs nothing.
    PrepareGraph,
}

/// The tag among `options`, or else one that no other session has.
fn session_tag(options: &[Setting]) -> String {
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let given = options.iter().rfind(|option| option.key == TAG_OPTION && !option.value.is_empty());
    given.map_or_else(|| format!("nibble-generate-{}", OPENED.fetch_add(1, Ordering::Relaxed)), |tag| tag.value.clone())
}

fn builder(runtime: &Runtime) -> Result<SessionBuilder> {
    Ok(ort::session::Session::builder(&runtime.environment)?)
}

pub(super) fn cpu_builder(runtime: &Runtime) -> Result<SessionBuilder> {
    // Higher levels may round activations to int8, and spinning threads would starve the emulator.
    let builder = builder(runtime)?.with_optimization_level(GraphOptimizationLevel::Level1).map_err(log::explain)?;
    let builder = builder.with_intra_op_spinning(false).map_err(log::explain)?;
    // Left to itself, the `ort` crate has ONNX Runtime choose among all registered providers.
    let cpu = runtime.environment.devices().find(|device| device.ep().is_ok_and(|ep| ep == "CPUExecutionProvider"));
    builder.with_devices([cpu.context("this ONNX Runtime has no CPU provider")?], None).map_err(log::explain)
}

/// On the CPU: the graph only looks rows up, its table then takes no GPU memory, and the operators that place an
/// image's vectors have shapes that depend on the tokens.
fn load_embedder(runtime: &Runtime, path: &Path) -> Result<ort::session::Session> {
    crate::hub::unshare(path);
    let mut builder = cpu_builder(runtime)?.with_intra_threads(1).map_err(log::explain)?;
    builder.commit_from_file(path).map_err(log::explain).with_context(|| format!("cannot load {}", path.display()))
}

fn configure(builder: SessionBuilder, entries: &[Setting]) -> Result<SessionBuilder> {
    entries
        .iter()
        .try_fold(builder, |builder, entry| builder.with_config_entry(&entry.key, &entry.value).map_err(log::explain))
}

fn append_cuda(builder: &mut SessionBuilder, options: &[Setting]) -> Result<()> {
    let keys = CStrings::new(options.iter().map(|option| option.key.as_str()))?;
    let values = CStrings::new(options.iter().map(|option| option.value.as_str()))?;
    let mut cuda = ptr::null_mut();
    // SAFETY: both arrays have the stated length, and the options are released once, after their last use.
    unsafe {
        call!(CreateCUDAProviderOptions(&mut cuda)).map_err(log::explain)?;
        let (keys, values) = (keys.pointers.as_ptr(), values.pointers.as_ptr());
        let result = call!(UpdateCUDAProviderOptions(cuda, keys, values, options.len()))
            .and_then(|()| call!(SessionOptionsAppendExecutionProvider_CUDA_V2(builder.ptr_mut(), cuda)));
        (ort::api().ReleaseCUDAProviderOptions)(cuda);
        result.map_err(log::explain)
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let strings = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings })
    }
}
