//! Requests and answers as applications see them, between JSON and a [`Generator`](crate::Generator)'s tokens.
//!
//! [`Settings`] and [`Chat`] are read from the [`Fields`] of a request, under the names of OpenAI's API. A [`Frontend`]
//! makes a [`Job`] of them: what to give the generator, and a [`Reader`] that turns its tokens into text, reasoning and
//! tool calls.

mod chat;
mod dialect;
mod fields;
mod grammar;
mod parser;
mod reader;
mod scan;
mod settings;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
pub use chat::Chat;
use dialect::Dialect;
pub use fields::{BadField, Fields};
pub use grammar::Grammar;
use grammar::{Compiler, Wanted};
pub use parser::Delta;
use parser::{Parser, Rules};
pub use reader::{Reader, Reply, Stop, ToolCall};
pub use settings::Settings;

use crate::generator::{Generation, Request};
use crate::model::Model;
use crate::text::{Rendered, TextStream, Tokenizer};

/// All that one model knows about text. It needs no session, and threads can share it.
pub struct Frontend {
    model: Arc<Model>,
    tokenizer: Option<Tokenizer>,
    dialect: Dialect,
    /// It takes a pass over the vocabulary, so it is made when the first grammar is.
    compiler: OnceLock<Result<Compiler>>,
}

/// A prompt that is ready for a generator. Each of several answers to it takes a clone.
#[derive(Clone)]
pub struct Job {
    pub prompt: Vec<u32>,
    pub generation: Generation,
    /// For [`Generator::add_constrained`](crate::Generator::add_constrained).
    pub grammar: Option<Grammar>,
    pub reader: Reader,
}

impl Job {
    pub fn request(&self) -> Request {
        Request::generate(self.prompt.clone(), self.generation.clone())
    }
}

impl Frontend {
    /// Without a tokenizer, prompts are token ids and answers have no text.
    pub fn new(model: Arc<Model>, tokenizer: Option<Tokenizer>) -> Self {
        let dialect = Dialect::of(tokenizer.as_ref().and_then(Tokenizer::template_source).unwrap_or_default());
        Self { model, tokenizer, dialect, compiler: OnceLock::new() }
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().context("the model has no tokenizer.json, so it takes and gives only token ids")
    }

    /// The prompt of a chat.
    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let tokenizer = self.tokenizer()?;
        let template = tokenizer.template_source().context("the model has no chat template, so it cannot chat")?;
        tokenizer.render(&chat.conversation_for(self.dialect, template)?)
    }

    /// The next message of a chat.
    pub fn chat(&self, chat: &Chat, settings: &Settings) -> Result<Job> {
        let Rendered { text, tokens } = self.render(chat)?;
        let (tokenizer, dialect) = (self.tokenizer()?, self.dialect);
        let opening = dialect.opening(&text);
        let rules = Rules { dialect, tools: chat.offered_tools().to_vec(), most_calls: chat.most_calls() };
        let markers = dialect.markers().filter_map(|marker| tokenizer.pieces().added_token(marker)).collect();
        let stream = TextStream::new(tokenizer.pieces().clone(), &[]);
        let reader = Reader::new(Some(stream), settings).with_parser(Parser::new(rules, opening), markers);
        self.job(tokens, settings, reader, Wanted { schema: settings.schema.as_ref(), chat: Some((chat, opening)) })
    }

    /// What follows a text.
    pub fn continuation(&self, prompt: Vec<u32>, settings: &Settings) -> Result<Job> {
        if !settings.stop.is_empty() {
            self.tokenizer().context(BadField::new("stop"))?;
        }
        let stream = self.tokenizer.as_ref().map(|tokenizer| TextStream::new(tokenizer.pieces().clone(), &prompt));
        let wanted = Wanted { schema: settings.schema.as_ref(), chat: None };
        self.job(prompt, settings, Reader::new(stream, settings), wanted)
    }

    fn job(&self, prompt: Vec<u32>, settings: &Settings, reader: Reader, wanted: Wanted<'_>) -> Result<Job> {
        let mut job = Job { prompt, generation: settings.generation.clone(), grammar: None, reader };
        job.request().check(&self.model)?;
        if let Some(field) = wanted.field() {
            ensure!(!job.generation.ignore_end, "ignore_eos cannot go with {field}, whose answer has an end");
            job.grammar = Some(self.compile(&wanted, field).context(BadField::new(field))?);
        }
        Ok(job)
    }

    fn compile(&self, wanted: &Wanted<'_>, field: &'static str) -> Result<Grammar> {
        let pieces = self.tokenizer()?.pieces();
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.model, pieces.clone(), self.dialect));
        compiler.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?.compile(wanted, field)
    }
}
