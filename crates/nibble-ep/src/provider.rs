//! The provider of one `InferenceSession`: claims nodes and compiles them.
//!
//! ONNX Runtime only logs an error from `GetCapability`, and Python answers one from `CreateEp` by trying again on the
//! CPU. An error from `Compile` reaches the caller. So a provider that is in trouble claims everything and fails there.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Once, OnceLock};

use anyhow::{Result, anyhow, bail};
use nibble_engine::{Host, Options, Preparation, RunMode, Session, claim};
use nibble_graph::MICROSOFT_DOMAIN;
use ort_sys::{OrtGraph, OrtNode, OrtRunOptions, OrtStatusPtr};

use crate::abi::{OrtEp, OrtEpGraphSupportInfo, OrtKernelRegistry, OrtNodeComputeInfo, OrtNodeFusionOptions, VERSION};
use crate::allocator::Allocator;
use crate::api::{Logger, catch, check, guard, runtime, slice};
use crate::compute::FusedNode;
use crate::convert::{Source, SourceNode};
use crate::devices::Offer;
use crate::replay::keep;
use crate::run::{Request, Runner};

/// What all providers of one registration have in common.
#[derive(Clone, Copy)]
pub struct Identity {
    pub name: &'static CStr,
    pub kernels: *const OrtKernelRegistry,
}

#[repr(C)]
pub struct Provider {
    base: OrtEp,
    identity: Identity,
    runner: Result<Arc<Runner>>,
    /// Why claiming failed.
    failure: OnceLock<anyhow::Error>,
    logger: Logger,
    declined_warning: Once,
}

impl Provider {
    pub fn new(
        identity: Identity,
        allocator: Result<&Allocator>,
        options: &[(String, String)],
        logger: Logger,
    ) -> Self {
        let base = OrtEp {
            ort_version_supported: VERSION,
            GetName: name,
            GetCapability: get_capability,
            Compile: compile,
            ReleaseNodeComputeInfos: release_compute_infos,
            layout_and_options: [None; 3],
            OnRunStart: on_run_start,
            OnRunEnd: on_run_end,
            resources: [None; 3],
            GetKernelRegistry: kernel_registry,
            IsConcurrentRunSupported: None,
            Sync: sync,
            CreateProfiler: None,
            IsGraphCaptureEnabled: trusts_graph_ids,
            IsGraphCaptured: knows_graph_id,
            ReplayGraph: replay,
            rest: [None; 2],
        };
        let runner = catch(|| {
            let Allocator { offer, borrower, .. } = allocator?;
            let runner = Runner::new(open_session(offer, options, logger)?);
            borrower.iter().for_each(|borrower| borrower.add(&runner));
            Ok(runner)
        });
        Self { base, identity, runner, failure: OnceLock::new(), logger, declined_warning: Once::new() }
    }

    /// Returns everything that went wrong.
    pub fn finish(self) -> Vec<anyhow::Error> {
        self.runner.map(|runner| runner.session.finish()).unwrap_or_default()
    }

    fn runner(&self) -> Result<&Arc<Runner>> {
        let runner = self.runner.as_ref().and_then(|runner| self.failure.get().map_or(Ok(runner), Err));
        runner.map_err(|error| anyhow!("{error:#}"))
    }

    fn session(&self) -> Result<&Session> {
        Ok(&self.runner()?.session)
    }

    /// Node indices, by group. `taken` lists nodes that are not on offer.
    fn groups(&self, source: Source<'_>, taken: &[usize]) -> Result<Vec<Vec<usize>>> {
        let (session, graph) = (self.session()?, source.convert()?);
        let names = || graph.inputs.iter().chain(&graph.outputs).map(|&id| graph[id].name.clone()).collect();
        self.runner()?.boundary.get_or_init(names);
        let mut claim = claim(&graph, taken, session.target())?;
        // ONNX Runtime may offer a graph several times: with local functions not yet inlined, or with our fused nodes.
        claim.declined.0.retain(|op_type, _| !op_type.starts_with(&*self.identity.name.to_string_lossy()));
        session.set_declined(claim.declined);
        // With nothing to compile, this may be the last word. It is not if a node could be a local function.
        if claim.groups.is_empty() && graph.nodes.iter().all(|node| ["", MICROSOFT_DOMAIN].contains(&&*node.domain)) {
            self.warn_of_declined(session);
        }
        Ok(claim.groups)
    }

    fn warn_of_declined(&self, session: &Session) {
        self.declined_warning.call_once(|| {
            let declined = session.declined();
            if !declined.0.is_empty() {
                self.logger.warn(&format!("these nodes are left to another provider, which is slow: {declined}"));
            }
        });
    }
}

fn open_session(offer: &Offer, options: &[(String, String)], logger: Logger) -> Result<Arc<Session>> {
    let device = offer.open()?.clone();
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables: Vec<_> = std::env::vars_os().map(|(key, value)| (lossy(key), lossy(value))).collect();
    let (options, warnings) = Options::parse(device.info().arch, options, &variables)?;
    warnings.iter().for_each(|warning| logger.warn(warning));
    let host = Host { version: runtime().version.clone(), warn: Box::new(move |warning| logger.warn(warning)) };
    Session::new(device, options, host)
}

unsafe extern "system" fn name(this: *const OrtEp) -> *const c_char {
    // SAFETY: `this` is the first field of a `Provider`.
    unsafe { (*this.cast::<Provider>()).identity.name.as_ptr() }
}

unsafe extern "system" fn kernel_registry(this: *mut OrtEp, registry: *mut *const OrtKernelRegistry) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`, and `registry` is where the result goes.
    unsafe { *registry = (*this.cast::<Provider>()).identity.kernels };
    OrtStatusPtr::default()
}

unsafe extern "system" fn get_capability(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    guard(|| {
        // SAFETY: `this` is the first field of a `Provider`, and the graph is lent for this call.
        let (this, source) = unsafe { (&*this.cast::<Provider>(), Source::new(graph)) };
        // A branch is claimed with its node or not at all.
        if source.is_branch()? {
            return Ok(());
        }
        let nodes = source.nodes()?;
        let (mut taken, mut free) = (Vec::new(), Vec::new());
        for (index, node) in nodes.iter().enumerate() {
            if node.is_taken()? { &mut taken } else { &mut free }.push(index);
        }
        let groups = catch(|| this.groups(source, &taken)).unwrap_or_else(|error| {
            this.failure.get_or_init(|| error);
            // Nodes of other providers may lie between ours, and a single node can always be fused.
            if taken.is_empty() { vec![free] } else { free.into_iter().map(|index| vec![index]).collect() }
        });
        let options = OrtNodeFusionOptions { ort_version_supported: VERSION, drop_constant_initializers: true };
        let add = runtime().ep.EpGraphSupportInfo_AddNodesToFuse;
        for group in groups.iter().filter(|group| !group.is_empty()) {
            let group: Vec<SourceNode<'_>> = group.iter().map(|&index| nodes[index]).collect();
            // SAFETY: a `SourceNode` is a pointer to a node of this graph.
            unsafe { check(add(support, group.as_ptr().cast(), group.len(), &options))? };
        }
        Ok(())
    })
}

unsafe extern "system" fn compile(
    this: *mut OrtEp,
    graphs: *const *const OrtGraph,
    fused_nodes: *const *const OrtNode,
    count: usize,
    compute_infos: *mut *mut OrtNodeComputeInfo,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`. The lists have `count` entries, lent for this call.
    guard(|| unsafe {
        let this = &*this.cast::<Provider>();
        let runner = this.runner()?;
        this.warn_of_declined(&runner.session);
        let load = |(&graph, &node)| FusedNode::load(runner, Source::new(graph), SourceNode::new(node));
        let loaded =
            slice(graphs, count).iter().zip(slice(fused_nodes, count)).map(load).collect::<Result<Vec<_>>>()?;
        for (index, node) in loaded.into_iter().enumerate() {
            *compute_infos.add(index) = Box::into_raw(Box::new(node)).cast();
        }
        Ok(())
    })
}

unsafe extern "system" fn release_compute_infos(_: *mut OrtEp, infos: *mut *mut OrtNodeComputeInfo, count: usize) {
    // SAFETY: each is null or came from `compile`, and is released once. The provider still holds the session, so
    // nothing but plain memory is freed here.
    unsafe {
        for &info in slice(infos, count).iter().filter(|info| !info.is_null()) {
            drop(Box::from_raw(info.cast::<FusedNode>()));
        }
    }
}

unsafe extern "system" fn on_run_start(this: *mut OrtEp, options: *const OrtRunOptions) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`, and the options own their entries.
    guard(|| unsafe {
        let this = &*this.cast::<Provider>();
        this.warn_of_declined(this.session()?);
        let entry = |key: &CStr| {
            let entry = (runtime().api.GetRunConfigEntry)(options, key.as_ptr());
            (!entry.is_null()).then(|| CStr::from_ptr(entry).to_bytes())
        };
        let preparation = match entry(c"nibble.prepare") {
            None => None,
            Some(b"kernels") => Some(Preparation::Kernels),
            Some(b"graph") => Some(Preparation::Graph),
            Some(other) => {
                bail!("bad value '{}' for nibble.prepare: valid values are kernels and graph", other.escape_ascii())
            }
        };
        let synchronize = entry(c"disable_synchronize_execution_providers") != Some(b"1");
        let graphs = entry(c"gpu_graph_id") != Some(b"-1");
        // ONNX Runtime has parsed it already.
        let id = || entry(c"gpu_graph_id").and_then(|id| str::from_utf8(id).ok()?.parse().ok()).unwrap_or(0);
        let graph_id = match entry(c"nibble.keep") {
            Some(text) => Some(keep(this.runner()?, text)?),
            None => (graphs && this.session()?.trusts_graph_ids()).then(id),
        };
        this.runner()?.start_run(Request { mode: RunMode { graphs, synchronize }, preparation, graph_id })
    })
}

unsafe extern "system" fn on_run_end(this: *mut OrtEp, _: *const OrtRunOptions, _synchronize: bool) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`.
    guard(|| unsafe { &*this.cast::<Provider>() }.runner()?.end_run())
}

unsafe extern "system" fn sync(this: *mut OrtEp) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`.
    guard(|| unsafe { &*this.cast::<Provider>() }.session()?.synchronize())
}

unsafe extern "system" fn trusts_graph_ids(this: *const OrtEp) -> bool {
    // SAFETY: `this` is the first field of a `Provider`.
    unsafe { &*this.cast::<Provider>() }.session().is_ok_and(Session::trusts_graph_ids)
}

unsafe extern "system" fn knows_graph_id(this: *const OrtEp, id: c_int) -> bool {
    // SAFETY: `this` is the first field of a `Provider`.
    unsafe { &*this.cast::<Provider>() }.runner().is_ok_and(|runner| runner.replays.has(id))
}

unsafe extern "system" fn replay(this: *mut OrtEp, id: c_int) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Provider`.
    guard(|| unsafe { &*this.cast::<Provider>() }.runner()?.replay(id))
}
