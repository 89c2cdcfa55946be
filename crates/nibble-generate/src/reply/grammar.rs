//! Answers that must follow a JSON schema or call a tool. llguidance turns a grammar into a mask for each token.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::chat::{Chat, ToolChoice};
use super::dialect::{CallFormat, Dialect, Opening};
use super::fields::BadField;
use crate::json::make_integers;
use crate::model::Model;
use crate::sampling::Constraint;
use crate::text::Pieces;

/// Of all the schemas in one grammar.
const MOST_SCHEMA_BYTES: usize = 128 << 10;

/// A compiled grammar, and how far an answer has come in it.
pub struct Grammar {
    matcher: Matcher,
    /// The request's field that it comes from. A dead end may show only in the answer, and is that field's fault.
    field: &'static str,
}

impl Clone for Grammar {
    /// llguidance's plain clones would share a lexer, and with it the limit on its states.
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), ..*self }
    }
}

impl Constraint for Grammar {
    fn allowed(&mut self, mask: &mut [u32]) -> Result<()> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(|error| blame(self.field, error))?;
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word = *allowed);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        // Once it has stopped, the token can only be an end token.
        if self.matcher.is_stopped() && !self.matcher.is_error() {
            Ok(())
        } else {
            self.matcher.consume_token(token).map_err(|error| blame(self.field, error))
        }
    }

    /// It shares the lexer, so what it works out there serves the answer too.
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self { matcher: self.matcher.clone(), ..*self })
    }
}

fn blame(field: &str, error: anyhow::Error) -> anyhow::Error {
    first_lines(error).context(BadField::new(field))
}

/// llguidance goes on to quote the grammar, which the caller has not written.
fn first_lines(error: anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    if line == "NoExtensionBias" {
        return anyhow!("no token can follow in this grammar, as when a $ref leads only back to itself");
    }
    anyhow!("{}", line.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(line, |(_, reason)| reason))
}

/// What a request asks of its answer.
pub struct Wanted<'a> {
    pub schema: Option<&'a Value>,
    pub chat: Option<(&'a Chat, Opening)>,
}

impl Wanted<'_> {
    /// The field that calls for a grammar, if one does.
    pub fn field(&self) -> Option<&'static str> {
        let constrains_calls = self.chat.is_some_and(|(chat, _)| {
            matches!(chat.choice, ToolChoice::Required | ToolChoice::Named(_))
                || chat.offered_tools().iter().any(is_strict)
        });
        if constrains_calls { Some("tools") } else { self.schema.map(|_| "response_format") }
    }
}

/// Some clients write it beside the function.
fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true || tool["strict"] == true
}

pub struct Compiler {
    factory: ParserFactory,
    pieces: Arc<Pieces>,
    dialect: Dialect,
}

impl Compiler {
    pub fn new(model: &Model, pieces: Arc<Pieces>, dialect: Dialect) -> Result<Self> {
        let width = model.signature.logits_width as u32;
        let ends: Vec<_> = (0..width).filter(|&token| model.config.ends_text(token)).collect();
        ensure!(!ends.is_empty(), "the model has no end token, so it cannot end where a grammar does");
        // A grammar reaches these tokens only by their ids, so that no string in an answer can hold one.
        let markers: Vec<_> = dialect.markers().filter_map(|marker| pieces.added_token(marker)).collect();
        let word = |token| match pieces.is_special(token) || markers.contains(&token) || ends.contains(&token) {
            true => [vec![TokTrie::SPECIAL_TOKEN_MARKER], pieces.bytes(token)].concat(),
            false => pieces.bytes(token),
        };
        let words: Vec<_> = (0..width).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(width, ends[0]), &words).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, pieces, dialect })
    }

    /// `field` is the one that calls for it.
    pub fn compile(&self, wanted: &Wanted<'_>, field: &'static str) -> Result<Grammar> {
        // A reference to itself leaves a schema no first token. Behind reasoning, that would show only in the answer.
        if wanted.chat.is_some() && wanted.schema.is_some_and(|schema| schema.to_string().contains("$ref")) {
            self.matcher(&Wanted { schema: wanted.schema, chat: None })?;
        }
        Ok(Grammar { matcher: self.matcher(wanted)?, field })
    }

    fn matcher(&self, wanted: &Wanted<'_>) -> Result<Matcher> {
        let mut lark = Lark { compiler: self, rules: String::new(), schemas: 0, schema_bytes: 0 };
        let content = wanted.schema.map(|schema| lark.json(schema, true));
        let start = match wanted.chat {
            Some((chat, opening)) => lark.message(chat, opening, content),
            None => content.unwrap_or_default(),
        };
        let bytes = lark.schema_bytes;
        ensure!(bytes <= MOST_SCHEMA_BYTES, "the schema has {bytes} bytes, and the limit is {MOST_SCHEMA_BYTES}");
        let text = format!("start: {start}\n{}TEXT: /(?s:.+)/\nBREAK: /\\n{{1,2}}/\n", lark.rules);
        let matcher = self.parse(&text).map_err(|error| {
            // llguidance cuts what it quotes at a fixed byte, and panics if that lies within a character.
            let has_panicked = error.to_string().starts_with("panic: ");
            let in_ascii = || self.parse(&text.replace(|letter: char| !letter.is_ascii(), "_")).err();
            first_lines(has_panicked.then(in_ascii).flatten().unwrap_or(error))
        })?;
        // Some grammars prove too large only now.
        matcher.deep_clone().compute_mask_or_eos().map(|_| matcher).map_err(first_lines)
    }

    fn parse(&self, lark: &str) -> Result<Matcher> {
        Ok(Matcher::new(Ok(self.factory.create_parser(TopLevelGrammar::from_lark(lark.into()))?)))
    }
}

/// Writes a grammar in llguidance's form of Lark. Each method returns an expression, and adds the rules that it needs.
struct Lark<'a> {
    compiler: &'a Compiler,
    rules: String,
    schemas: usize,
    schema_bytes: usize,
}

impl Lark<'_> {
    fn rule(&mut self, head: &str, body: &str) -> String {
        _ = writeln!(self.rules, "{head}: {body}");
        head.split('[').next().unwrap_or(head).into()
    }

    /// Without `is_strict`, keywords that llguidance lacks are passed over.
    fn json(&mut self, schema: &Value, is_strict: bool) -> String {
        self.schema_bytes += schema.to_string().len();
        self.schemas += 1;
        let mut schema = schema.clone();
        make_integers(&mut schema);
        // With free white space, a model that is at a loss writes nothing else.
        schema["x-guidance"] = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !is_strict,
        });
        self.rule(&format!("schema{}", self.schemas), &format!("%json {schema}"))
    }

    fn marker(&self, text: &str) -> String {
        self.compiler.pieces.added_token(text).map_or_else(|| quoted(text), |token| format!("<[{token}]>"))
    }

    /// Any text, and then the marker.
    fn through(&mut self, rule: &str, marker: &str) -> String {
        match self.compiler.pieces.added_token(marker) {
            Some(token) => format!("TEXT? <[{token}]>"),
            None => self.rule(&format!("{rule}[lazy]"), &format!("/(?s:.*)/ {}", quoted(marker))),
        }
    }

    /// An assistant's turn: reasoning, and then content or calls. Without `content`, that is any text.
    fn message(&mut self, chat: &Chat, opening: Opening, content: Option<String>) -> String {
        let Dialect { calls: format, reasoning, .. } = self.compiler.dialect;
        let opener = format.opener().map(|opener| self.marker(opener)).unwrap_or_default();
        let calls = (chat.choice != ToolChoice::None).then(|| self.calls(chat, &opener));
        let (channel, message) = (self.marker("<|channel|>"), self.marker("<|message|>"));
        let mut choices = Vec::from_iter(calls.as_ref().map(|calls| format!("{opener} {calls}")));
        if matches!(chat.choice, ToolChoice::None | ToolChoice::Auto) {
            match (format, content, format.opener().zip(calls)) {
                (CallFormat::Harmony, content, _) => {
                    choices.push(format!("{channel} \"final\" {message} {}", content.as_deref().unwrap_or("TEXT?")));
                }
                (_, Some(content), _) => choices.push(content),
                (_, None, Some((opener, calls))) => {
                    choices = vec!["TEXT?".into(), format!("{} {calls}", self.through("preamble", opener))];
                }
                (_, None, None) => choices.push(r"/[^{\s](?s:.*)/".into()),
            }
        }
        let thought = match (reasoning, opening) {
            _ if format == CallFormat::Harmony => {
                let (through, start) = (self.through("thought", "<|end|>"), self.marker("<|start|>"));
                format!("({channel} \"analysis\" {message} {through} {start} \"assistant\")?")
            }
            (Some([open, close]), Opening::MayReason) => {
                format!("({} {} BREAK?)?", self.marker(open), self.through("thought", close))
            }
            (Some([_, close]), Opening::InReasoning) => format!("{} BREAK?", self.through("thought", close)),
            _ => String::new(),
        };
        format!("{thought} ({})", choices.join(" | "))
    }

    /// All that follows the first `opener`.
    fn calls(&mut self, chat: &Chat, opener: &str) -> String {
        let is_wanted = |tool: &&Value| match &chat.choice {
            ToolChoice::Named(name) => tool["function"]["name"] == **name,
            _ => true,
        };
        let each: Vec<_> = chat.offered_tools().iter().filter(is_wanted).map(|tool| self.call(tool)).collect();
        let call = self.rule("call", &each.join(" | "));
        let more = |between: &str| if chat.most_calls() > 1 { format!("({between} {call})*") } else { String::new() };
        match self.compiler.dialect.calls {
            CallFormat::Tagged => format!("{call} {}", more(&format!("\"\\n\" {opener}"))),
            CallFormat::MistralList => format!("/ ?\\[/ {call} {} \"]\"", more("\", \"")),
            CallFormat::MistralNamed => format!("{call} {}", more(opener)),
            CallFormat::Bare | CallFormat::Harmony => call,
        }
    }

    fn call(&mut self, tool: &Value) -> String {
        let name = tool["function"]["name"].as_str().unwrap_or_default();
        let mut schema = tool["function"].get("parameters").cloned().unwrap_or(json!({"additionalProperties": false}));
        schema["type"] = "object".into();
        let arguments = self.json(&schema, is_strict(tool));
        let head = |before: &str, key: &str| quoted(&format!("{before}{{\"name\": \"{name}\", \"{key}\": "));
        match self.compiler.dialect.calls {
            CallFormat::Tagged => {
                format!("{} {arguments} \"}}\\n\" {}", head("\n", "arguments"), self.marker("</tool_call>"))
            }
            CallFormat::Bare => format!("{} {arguments} \"}}\"", head("", "parameters")),
            CallFormat::MistralList => format!("{} {arguments} \"}}\"", head("", "arguments")),
            CallFormat::MistralNamed => format!("{} {} {arguments}", quoted(name), self.marker("[ARGS]")),
            CallFormat::Harmony => {
                let [channel, constrain, message] =
                    ["<|channel|>", "<|constrain|>", "<|message|>"].map(|marker| self.marker(marker));
                let recipient = quoted(&format!("commentary to=functions.{name} "));
                format!("{channel} {recipient} {constrain}? \"json\" {message} {arguments}")
            }
        }
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
