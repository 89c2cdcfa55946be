//! ONNX Runtime, the plugin and sessions. All unsafe calls into either library are below this module.

mod floats;
mod library;
mod log;
mod plugin;
mod queue;
mod repeatable;
mod session;
mod setting;
mod stats;
mod tensor;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use ort::environment::Environment;
use ort::logging::LogLevel;
pub use plugin::Plugin;
pub(crate) use queue::{Download, Queue};
pub(crate) use repeatable::Repeatable;
pub(crate) use session::RunMode;
pub use session::{Binding, Session};
pub use setting::Setting;
pub use stats::Stats;
pub use tensor::{Location, Tensor};

pub struct Runtime {
    pub path: PathBuf,
    pub version: String,
    environment: Environment,
}

impl Runtime {
    /// Loads ONNX Runtime, from `path` if given. Once in a process.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let library = library::find(path)?;
        let version = library::check_version(&library)?;
        let builder = ort::init_from(&library).map_err(|error| anyhow!("{error}"))?;
        let environment =
            builder.with_name("nibble").with_telemetry(false).with_logger(Arc::new(log::record)).build()?;
        environment.set_log_level(LogLevel::Warning);
        Ok(Self { path: library, version, environment })
    }
}

/// Calls a function of ONNX Runtime's C API that returns a status, for what the `ort` crate does not wrap or cannot
/// do with a plugin's memory. Unsafe, on that function's conditions.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ort::Error::result_from_status((ort::api().$function)($($argument),*))
    };
}
use call;
