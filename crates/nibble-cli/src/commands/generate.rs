//! `nibble generate`.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::steady_median;
use crate::args::{Common, count};
use crate::decoder::{Decoder, PREFILL_CHUNK, Style};
use crate::runtime::Session;
use crate::text::{Sampler, Sampling, Tokenizer};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(short = 'n', long, value_name = "N", default_value_t = 256, value_parser = count)]
    tokens: usize,
    /// The most prompt tokens in one step
    #[arg(long, value_name = "N", default_value_t = PREFILL_CHUNK, value_parser = count)]
    prefill_chunk: usize,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> Result<()> {
    let mut sampler = Sampler::new(args.sampling)?;
    let model = args.common.open_model()?;
    let tokenizer = Tokenizer::open(&model, args.raw)?;
    let prompt = tokenizer.encode(args.system.as_deref(), &args.prompt.clone().map_or_else(read_prompt, Ok)?)?;
    let (prompt_length, context) = (prompt.len(), model.config.context_length);
    ensure!(
        prompt_length <= context,
        "the prompt has {prompt_length} tokens and the model takes {context}; shorten it"
    );
    // The last token is never fed back, so it needs no room.
    let limit = args.tokens.min(context - prompt_length + 1);

    let start = Instant::now();
    let (runtime, plugin) = args.common.start()?;
    let session = Session::nibble(&runtime, &plugin, &model, &args.common.options)?;
    let mut decoder = Decoder::new(&session, Style::Fixed, 1, prompt_length + limit - 1)?;
    eprintln!("loaded on {} in {:.1} s", session.stats()?.device_name(), start.elapsed().as_secs_f64());
    if !args.raw && !tokenizer.has_template() {
        eprintln!("the model has no chat template, so it continues the prompt as it is");
    }

    let prefill = decoder.prefill(&[prompt], args.prefill_chunk)?;
    let mut text_of = tokenizer.stream();
    let (mut generated, mut times) = (0, Vec::<Duration>::new());
    let mut step_start = None::<Instant>;
    let finished = loop {
        let logits = decoder.logits()?.finite()?;
        let token = sampler.pick(logits.rows().next().context("there are no logits")?);
        times.extend(step_start.map(|start| start.elapsed()));
        generated += 1;
        if model.config.ends_text(token) {
            break true;
        }
        print!("{}", text_of(token)?.unwrap_or_default());
        io::stdout().flush()?;
        if generated == limit {
            break false;
        }
        step_start = Some(Instant::now());
        decoder.step(&[token])?;
    };
    println!();

    if !finished {
        eprintln!("stopped at {}", if limit < args.tokens { "the end of the model's context" } else { "--tokens" });
    }
    eprintln!("prompt: {prompt_length} tokens in {:.2} s", prefill.as_secs_f64());
    match times[..] {
        [] => eprintln!("answer: 1 token"),
        _ => eprintln!("answer: {generated} tokens, {:.1} tokens/s", 1e3 / steady_median(&times)),
    }
    eprintln!("graphs: {}", session.stats()?);
    Ok(())
}

fn read_prompt() -> Result<String> {
    ensure!(!io::stdin().is_terminal(), "there is no prompt; give one with --prompt or on standard input");
    let text = io::read_to_string(io::stdin()).context("cannot read the prompt from standard input")?;
    let prompt = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!prompt.is_empty(), "there is no prompt; give one with --prompt or on standard input");
    Ok(prompt.replace("\r\n", "\n"))
}
