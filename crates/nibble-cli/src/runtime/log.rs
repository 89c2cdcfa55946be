//! ONNX Runtime's log. It both logs and returns most errors, so logged ones are kept until a call fails.

use std::sync::{Mutex, PoisonError};

use anyhow::{Error, anyhow};
use ort::logging::LogLevel;

static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn record(level: LogLevel, _category: &str, _id: &str, _location: &str, message: &str) {
    match level {
        LogLevel::Error | LogLevel::Fatal => ERRORS.lock().unwrap_or_else(PoisonError::into_inner).push(message.into()),
        // ONNX Runtime's own search for hardware warns on many servers, and the plugin does not depend on it.
        LogLevel::Warning if !message.contains("device discovery") => eprintln!("warning: {message}"),
        _ => {}
    }
}

/// The error, with whatever was logged on the way to it and says something else.
pub fn explain<R>(error: ort::Error<R>) -> Error {
    let mut message = error.message().trim().to_owned();
    for logged in ERRORS.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        if !message.contains(logged.trim()) && !logged.contains(&message) {
            message = format!("{}; {message}", logged.trim());
        }
    }
    anyhow!(message)
}
