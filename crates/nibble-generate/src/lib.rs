//! Text generation on Nibble. The library runs models only through ONNX Runtime, as any other client of the plugin
//! does, and it prints nothing: see [`observer`].
//!
//! Start with [`Generator`]; `examples/answer.rs` is a whole program. Each module uses only those listed before it.
//!
//! | Module | Job |
//! |---|---|
//! | [`observer`] | warnings and progress, for the application to show |
//! | [`files`], [`json`], [`config`] | text files, settings in JSON, and a model's configuration |
//! | [`optimum`] | the folders of Optimum and onnx-community |
//! | [`hub`] | downloads from Hugging Face |
//! | [`export`] | checkpoints as model folders, and their cache |
//! | [`model`] | a model folder, and what its graph takes and gives |
//! | [`text`] | the tokenizer and the chat template |
//! | [`runtime`] | ONNX Runtime, the plugin, sessions and tensors |
//! | [`calibration`] | a text through a checkpoint's layers, for an export that rounds better |
//! | [`logits`], [`sampling`] | from a step's output to the next token |
//! | [`compression`] | a model with a compressed KV cache |
//! | [`decoder`] | a rectangular batch of sequences and its cache, step by step |
//! | [`generator`] | requests, their scheduling, drafts, and the one loop that generates text |
//! | [`reply`] | requests by the names of OpenAI's API, grammars, stop strings, reasoning and tool calls |
//! | [`rollout`] | from rows of JSON to whole answers, for the program and Python |

pub mod calibration;
pub mod compression;
pub mod config;
pub mod decoder;
pub mod export;
pub mod files;
pub mod generator;
pub mod hub;
pub mod json;
pub mod logits;
pub mod model;
pub mod observer;
pub mod optimum;
pub mod reply;
pub mod rollout;
pub mod runtime;
pub mod sampling;
pub mod text;

pub use compression::Compression;
pub use generator::{
    Answer, DraftSource, Event, Finish, Generation, Generator, Limits, MOST_TOP_LOGPROBS, Metrics, Progress, Request,
    RequestId, Speculation, Task,
};
pub use model::Model;
pub use sampling::{Constraint, Sampling};
pub use text::Tokenizer;
