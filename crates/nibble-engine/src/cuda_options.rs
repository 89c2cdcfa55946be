//! The provider options of ONNX Runtime's CUDA provider, so that code written for it runs unchanged.

use anyhow::{Context, Result, bail, ensure};
use nibble_device::Stream;

use crate::Options;
use crate::options::switch;

pub const STREAM_OPTION: &str = "user_compute_stream";
const HAS_STREAM: &str = "has_user_compute_stream";

/// Every value of these holds as it is: there is no cuDNN and no TF32, norms sum in fp32, and one queue runs everything.
const SATISFIED_SWITCHES: [&str; 8] = [
    "cudnn_conv_use_max_workspace",
    "cudnn_conv1d_pad_to_nc1d",
    "do_copy_in_default_stream",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "prefer_nhwc",
    "use_ep_level_unified_stream",
    "use_tf32",
];

/// Applies an option, and returns whether it is one of these. `given` lists all that the session was given.
pub(crate) fn set(options: &mut Options, key: &str, value: &str, given: &[(String, String)]) -> Result<bool> {
    match key {
        // The null stream is the default one, with which the device's queue is ordered anyway.
        STREAM_OPTION => options.user_compute_stream = Some(Stream(number(value)?)).filter(|stream| stream.0 != 0),
        HAS_STREAM => {
            let named = given.iter().any(|(key, _)| key == STREAM_OPTION);
            ensure!(!switch(value)? || named, "give the stream's address as {STREAM_OPTION}");
        }
        "gpu_mem_limit" => options.gpu_mem_limit = Some(number(value)?),
        "arena_extend_strategy" => one_of(value, &["kNextPowerOfTwo", "kSameAsRequested"])?,
        "cudnn_conv_algo_search" => one_of(value, &["EXHAUSTIVE", "HEURISTIC", "DEFAULT"])?,
        "tunable_op_enable" | "tunable_op_tuning_enable" => ensure!(!switch(value)?, "Nibble's tuner is gemm=tuned"),
        "tunable_op_max_tuning_duration_ms" => ensure!(number(value)? == 0, "Nibble's tuner is gemm=tuned"),
        "sdpa_kernel" => ensure!(number(value)? == 0, "Nibble chooses among attention kernels of its own"),
        "gpu_external_alloc" | "gpu_external_free" | "gpu_external_empty_cache" => {
            ensure!(number(value)? == 0, "Nibble takes no allocator; bind the other library's tensors by pointer");
        }
        _ if SATISFIED_SWITCHES.contains(&key) => drop(switch(value)?),
        _ => return Ok(false),
    }
    Ok(true)
}

fn number(value: &str) -> Result<usize> {
    let parsed = value.strip_prefix("0x").map_or_else(|| value.parse(), |digits| usize::from_str_radix(digits, 16));
    parsed.ok().context("it must be a whole number from 0 up")
}

fn one_of(value: &str, valid: &[&str]) -> Result<()> {
    if !valid.contains(&value) {
        bail!("valid values are {}", valid.join(", "));
    }
    Ok(())
}
