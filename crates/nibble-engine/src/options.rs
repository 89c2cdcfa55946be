//! Provider options and environment variables, read once into one typed value.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nibble_device::tuner::Tuning;
use nibble_device::{DeviceInfo, KernelOrigin, Sources, Stream};
use nibble_graph::schema::ExpertLayout;
use nibble_ops::{GemmMode, Target};
use serde::{Serialize, Serializer};

use crate::cuda_options;

const NAMES: [&str; 20] = [
    "graphs",
    "prefetch",
    "fusion",
    "persistent",
    "batch_invariant",
    "activations",
    "gemm",
    "tuning",
    "expert_layout",
    "arch",
    "compile_ahead",
    "share_weights",
    "cache_dir",
    "kernel_dir",
    "stats_file",
    "profile",
    "graph_cache",
    "trust_graph_ids",
    "fail_capture",
    "session_tag",
];
/// ONNX Runtime's name for `graphs`.
pub const GRAPHS_ALIAS: &str = "enable_cuda_graph";
const PREFETCH_ALIAS: &str = "ONNX_GENAI_ZP_SPLITK_PREFETCH";
const PREFIX: &str = "NIBBLE_";
/// Variables that belong to the process and are no options.
const OTHER_VARIABLES: [&str; 4] = ["NIBBLE_API_KEY", "NIBBLE_DEVICE", "NIBBLE_EMULATOR_GPU", "NIBBLE_EMULATOR_SMS"];

/// The oldest architecture, which every GPU can be held to, and the shared memory of its smallest cards.
const PORTABLE_ARCH: u32 = 80;
const PORTABLE_SHARED_PER_BLOCK: usize = 99 << 10;
const PORTABLE_SHARED_PER_MULTIPROCESSOR: usize = 100 << 10;

/// See `docs/options.md`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Options {
    pub graphs: bool,
    pub prefetch: bool,
    pub persistent: bool,
    pub fusion: bool,
    pub batch_invariant: bool,
    #[serde(rename = "activations", serialize_with = "serialize_activations")]
    pub int8_activations: bool,
    #[serde(serialize_with = "serialize_gemm")]
    pub gemm: GemmMode,
    pub tuning: Tuning,
    #[serde(serialize_with = "serialize_expert_layout")]
    pub expert_layout: ExpertLayout,
    #[serde(serialize_with = "serialize_arch")]
    pub arch: u32,
    /// Whether `arch=sm_80` was asked for, as opposed to being the GPU's own.
    #[serde(skip)]
    pub portable: bool,
    /// `None` leaves it to the device.
    pub compile_ahead: Option<bool>,
    pub share_weights: bool,
    #[serde(serialize_with = "serialize_path")]
    pub cache_dir: PathBuf,
    pub kernel_dir: Option<PathBuf>,
    #[serde(rename = "edited_kernels", serialize_with = "serialize_edited")]
    pub sources: Sources,
    pub stats_file: Option<PathBuf>,
    pub profile: Option<PathBuf>,
    pub graph_cache: usize,
    pub trust_graph_ids: bool,
    pub fail_capture: bool,
    /// The caller's own name for the session. It has no effect, and the statistics give it beside the options.
    #[serde(skip)]
    pub session_tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_compute_stream: Option<Stream>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_mem_limit: Option<usize>,
}

impl Options {
    /// Returns the options and any warnings. `arch` is the GPU's; `variables` is the whole environment.
    pub fn parse(
        arch: u32,
        provider: &[(String, String)],
        variables: &[(String, String)],
    ) -> Result<(Self, Vec<String>)> {
        let mut options = Self {
            graphs: true,
            prefetch: true,
            persistent: true,
            fusion: true,
            batch_invariant: false,
            int8_activations: false,
            gemm: GemmMode::Invariant,
            tuning: Tuning::Budget,
            expert_layout: ExpertLayout::Auto,
            arch,
            portable: false,
            compile_ahead: None,
            share_weights: false,
            cache_dir: default_cache_dir(),
            kernel_dir: None,
            sources: Sources::default(),
            stats_file: None,
            profile: None,
            graph_cache: 64,
            trust_graph_ids: false,
            fail_capture: false,
            session_tag: None,
            user_compute_stream: None,
            gpu_mem_limit: None,
        };
        // Later settings win, so second names come before first names and variables before provider options.
        let mut by_variable = vec![(PREFETCH_ALIAS.into(), "prefetch"), (variable_of(GRAPHS_ALIAS), "graphs")];
        by_variable.extend(NAMES.map(|name| (variable_of(name), name)));
        for (variable, name) in &by_variable {
            if let Some(value) = find(variables, variable).filter(|value| !value.is_empty()) {
                options.set(name, value, arch).with_context(|| format!("bad value '{value}' for {variable}"))?;
            }
        }
        for (key, value) in provider.iter().filter(|(key, _)| key != GRAPHS_ALIAS && !NAMES.contains(&&**key)) {
            let known = cuda_options::set(&mut options, key, value, provider);
            ensure!(
                known.with_context(|| format!("bad value '{value}' for the option {key}"))?,
                "unknown provider option '{key}'; the options are {}, and those of ONNX Runtime's CUDA provider",
                NAMES.join(", ")
            );
        }
        for (key, name) in [(GRAPHS_ALIAS, "graphs")].into_iter().chain(NAMES.map(|name| (name, name))) {
            if let Some(value) = find(provider, key) {
                options.set(name, value, arch).with_context(|| format!("bad value '{value}' for the option {key}"))?;
            }
        }
        ensure!(
            !options.batch_invariant || options.gemm != GemmMode::Tuned,
            "batch_invariant=1 excludes gemm=tuned, whose bits follow the token count; use gemm=invariant or gemm=tree"
        );
        ensure!(
            !options.batch_invariant || !options.int8_activations,
            "batch_invariant=1 excludes activations=int8, which rounds only in large steps; use activations=native"
        );
        let is_known = |key: &str| OTHER_VARIABLES.contains(&key) || by_variable.iter().any(|known| known.0 == key);
        let unknown = variables.iter().filter(|(key, _)| key.starts_with(PREFIX) && !is_known(key));
        let valid = NAMES.map(variable_of).join(", ");
        let warnings = unknown.map(|(key, _)| format!("the unknown variable {key} has no effect; valid are {valid}"));
        Ok((options, warnings.collect()))
    }

    pub fn target(&self, device: &DeviceInfo) -> Target {
        let limit = |own: usize, portable: usize| if self.portable { own.min(portable) } else { own };
        Target {
            arch: self.arch,
            multiprocessors: device.multiprocessors,
            shared_per_block: limit(device.shared_per_block, PORTABLE_SHARED_PER_BLOCK),
            shared_per_multiprocessor: limit(device.shared_per_multiprocessor, PORTABLE_SHARED_PER_MULTIPROCESSOR),
            memory_bytes_per_ns: device.memory_bytes_per_ns,
            warpgroup_mma: device.warpgroup_mma && !self.portable,
            cluster_stores: device.cluster_stores && !self.portable,
            prefetch: self.prefetch,
            persistent: self.needs_chain(device).is_none(),
            fusion: self.fusion,
            batch_invariant: self.batch_invariant,
            int8_activations: self.int8_activations,
            gemm: self.gemm,
            expert_layout: self.expert_layout,
            stand_ins: false,
        }
    }

    /// Why no step can take the one-kernel step, if that is so.
    pub(crate) fn needs_chain(&self, device: &DeviceInfo) -> Option<&'static str> {
        // Other cards have too little shared memory for its ring, or have not been timed with it.
        let reasons = [
            (!self.persistent, "the option persistent is off"),
            (!self.prefetch, "the option prefetch is off"),
            (!self.fusion, "the option fusion is off"),
            (self.arch != 90, "it needs sm_90"),
            (!device.cooperates, "the device, its driver or NVRTC cannot run it"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    pub fn kernel_origin(&self) -> KernelOrigin {
        KernelOrigin { sources: self.sources.clone(), cache_dir: self.cache_dir.clone() }
    }

    fn set(&mut self, name: &str, value: &str, device_arch: u32) -> Result<()> {
        match name {
            "graphs" => self.graphs = switch(value)?,
            "prefetch" => self.prefetch = switch(value)?,
            "persistent" => self.persistent = switch(value)?,
            "fusion" => self.fusion = switch(value)?,
            "batch_invariant" => self.batch_invariant = switch(value)?,
            "compile_ahead" => self.compile_ahead = Some(switch(value)?),
            "share_weights" => self.share_weights = switch(value)?,
            "trust_graph_ids" => self.trust_graph_ids = switch(value)?,
            "fail_capture" => self.fail_capture = switch(value)?,
            "activations" => match value {
                "native" | "int8" => self.int8_activations = value == "int8",
                _ => bail!("valid values are native and int8"),
            },
            "gemm" => match value {
                "invariant" => self.gemm = GemmMode::Invariant,
                "tree" => self.gemm = GemmMode::Tree,
                "tuned" => self.gemm = GemmMode::Tuned,
                _ => bail!("valid values are invariant, tree and tuned"),
            },
            "tuning" => match value {
                "budget" => self.tuning = Tuning::Budget,
                "flat" => self.tuning = Tuning::Flat,
                "off" => self.tuning = Tuning::Off,
                _ => bail!("valid values are budget, flat and off"),
            },
            "expert_layout" => {
                let layout = ExpertLayout::ALL.into_iter().find(|layout| layout.name() == value);
                self.expert_layout = layout.context("valid values are auto, plain and prepacked")?;
            }
            "arch" => {
                self.portable = value == arch_name(PORTABLE_ARCH);
                let own = arch_name(device_arch);
                ensure!(self.portable || value == own, "valid values are sm_80 and the GPU's own, {own}");
                self.arch = if self.portable { PORTABLE_ARCH } else { device_arch };
            }
            "cache_dir" => {
                ensure!(!value.is_empty() && !Path::new(value).is_file(), "it must name a folder");
                self.cache_dir = std::path::absolute(value)?;
            }
            "kernel_dir" if value.is_empty() => (self.kernel_dir, self.sources) = (None, Sources::default()),
            "kernel_dir" => {
                let path = std::path::absolute(value)?;
                ensure!(path.to_str().is_some(), "the full path, {}, must be UTF-8", path.display());
                (self.sources, self.kernel_dir) = (Sources::read(&path)?, Some(path));
            }
            "session_tag" => self.session_tag = (!value.is_empty()).then(|| value.into()),
            "stats_file" => self.stats_file = output_file(value)?,
            "profile" => self.profile = output_file(value)?,
            "graph_cache" => {
                let count = value.parse().ok().filter(|&count| count > 0);
                self.graph_cache = count.context("valid values are whole numbers from 1 up")?;
            }
            _ => unreachable!("{name} is listed as an option"),
        }
        Ok(())
    }
}

/// The folder of the kernel cache for a session with these provider options, in this process's environment.
pub fn cache_dir(provider: &[(String, String)]) -> PathBuf {
    let variable = || std::env::var_os(variable_of("cache_dir")).filter(|path| !path.is_empty()).map(PathBuf::from);
    find(provider, "cache_dir").map(PathBuf::from).or_else(variable).unwrap_or_else(default_cache_dir)
}

/// `nibble` in the user's cache folder.
fn default_cache_dir() -> PathBuf {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = || std::env::home_dir().map(|home| home.join(".cache"));
    named.or_else(home).unwrap_or_else(std::env::temp_dir).join("nibble")
}

pub(crate) fn arch_name(arch: u32) -> String {
    format!("sm_{arch}")
}

fn variable_of(name: &str) -> String {
    format!("{PREFIX}{}", name.to_uppercase())
}

fn find<'a>(pairs: &'a [(String, String)], key: &str) -> Option<&'a str> {
    pairs.iter().find(|pair| pair.0 == key).map(|pair| &*pair.1)
}

pub(crate) fn switch(value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "1" | "true" | "on" => Ok(true),
        "0" | "false" | "off" => Ok(false),
        _ => bail!("valid values are 1, 0, true, false, on and off"),
    }
}

/// These files are written at release, when it is too late to tell the caller, so the path is checked now.
fn output_file(value: &str) -> Result<Option<PathBuf>> {
    if value.is_empty() {
        return Ok(None);
    }
    let path = std::path::absolute(value)?;
    ensure!(path.to_str().is_some(), "the full path, {}, must be UTF-8", path.display());
    ensure!(!path.is_dir() && path.parent().is_some_and(Path::is_dir), "it must name a file in a folder that exists");
    Ok(Some(path))
}

fn serialize_arch<S: Serializer>(arch: &u32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&arch_name(*arch))
}

fn serialize_edited<S: Serializer>(sources: &Sources, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(sources.edited())
}

fn serialize_expert_layout<S: Serializer>(layout: &ExpertLayout, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(layout.name())
}

fn serialize_activations<S: Serializer>(int8: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(if *int8 { "int8" } else { "native" })
}

fn serialize_gemm<S: Serializer>(gemm: &GemmMode, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(gemm.name())
}

fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(provider: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<(Options, Vec<String>)> {
        let own = |pairs: &[(&str, &str)]| pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect::<Vec<_>>();
        Options::parse(90, &own(provider), &own(variables))
    }

    fn error(provider: &[(&str, &str)], variables: &[(&str, &str)]) -> String {
        format!("{:#}", parse(provider, variables).unwrap_err())
    }

    #[test]
    fn switches_take_every_spelling() {
        for (value, expected) in [("1", true), ("TRUE", true), ("On", true), ("0", false), ("False", false)] {
            assert_eq!(parse(&[("fusion", value)], &[]).unwrap().0.fusion, expected);
            assert_eq!(parse(&[], &[("NIBBLE_BATCH_INVARIANT", value)]).unwrap().0.batch_invariant, expected);
        }
    }

    #[test]
    fn provider_options_and_first_names_win() {
        let prefetch = |provider, variables| parse(provider, variables).unwrap().0.prefetch;
        assert!(!prefetch(&[], &[(PREFETCH_ALIAS, "off")]));
        assert!(prefetch(&[], &[("NIBBLE_PREFETCH", "1"), (PREFETCH_ALIAS, "0")]));
        assert!(prefetch(&[("prefetch", "1")], &[("NIBBLE_PREFETCH", "0")]));
        let graphs = |provider, variables| parse(provider, variables).unwrap().0.graphs;
        assert!(!graphs(&[(GRAPHS_ALIAS, "0")], &[("NIBBLE_GRAPHS", "1")]));
        assert!(graphs(&[("graphs", "1"), (GRAPHS_ALIAS, "0")], &[]));
    }

    #[test]
    fn errors_list_what_is_valid() {
        assert!(error(&[("prefetc", "1")], &[]).contains("'prefetc'; the options are graphs, prefetch"));
        assert!(error(&[], &[("NIBBLE_GRAPHS", "yes")]).contains("'yes' for NIBBLE_GRAPHS: valid values are 1, 0"));
        assert!(error(&[("arch", "sm_75")], &[]).contains("sm_80 and the GPU's own, sm_90"));
        assert!(error(&[("gemm", "fast")], &[]).contains("invariant, tree and tuned"));
        assert!(error(&[("tuning", "1")], &[]).contains("budget, flat and off"));
        assert!(error(&[("gemm", "tuned")], &[("NIBBLE_BATCH_INVARIANT", "1")]).contains("excludes gemm=tuned"));
        assert!(error(&[("graph_cache", "0")], &[]).contains("from 1 up"));
        assert!(error(&[("stats_file", "/no/such/folder/stats")], &[]).contains("folder that exists"));
    }

    #[test]
    fn only_unknown_variables_get_a_warning() {
        let variables = [
            ("NIBBLE_PREFECTH", "0"),
            ("NIBBLE_DEVICE", "emulator"),
            ("NIBBLE_API_KEY", "k"),
            ("NIBBLE_GRAPHS", ""),
            ("A", ""),
        ];
        let (options, warnings) = parse(&[], &variables).unwrap();
        assert!(options.prefetch && options.graphs);
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].contains("NIBBLE_PREFECTH"));
    }

    #[test]
    fn sm_80_holds_the_target_to_a_consumer_card() {
        let hopper = DeviceInfo {
            name: String::new(),
            driver: String::new(),
            arch: 90,
            multiprocessors: 132,
            shared_per_block: 227 << 10,
            shared_per_multiprocessor: 228 << 10,
            memory_bytes_per_ns: 0,
            warpgroup_mma: true,
            cluster_stores: true,
            cooperates: true,
        };
        let limits = |arch| {
            let target = parse(&[("arch", arch)], &[]).unwrap().0.target(&hopper);
            (target.arch, target.shared_per_block >> 10, target.shared_per_multiprocessor >> 10, target.warpgroup_mma)
        };
        assert_eq!(limits("sm_80"), (80, 99, 100, false));
        assert_eq!(limits("sm_90"), (90, 227, 228, true));
    }
}
