//! `nibble serve`.

use std::net::TcpListener;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nibble_generate::reply::Frontend;
use nibble_generate::{Generator, Limits, Tokenizer};
use nibble_server::{Config, Server};

use crate::args::{Common, SpeculationArgs, count};
use crate::cache::CacheArgs;
use crate::output::say;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is all of this machine's
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The bearer token that clients must send [default: NIBBLE_API_KEY, or none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// What clients call the model [default: MODEL as it is given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The most tokens of a prompt and its answer [default: the model's context, as far as the cache holds it]
    #[arg(long, value_name = "N", value_parser = count)]
    context: Option<usize>,
    /// The most sequences that run together
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count)]
    batch: usize,
    /// The most sequences that run or wait; more get the status 429
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count)]
    queue: usize,
    /// The tokens that the cache holds for all sequences [default: by the free memory]
    #[arg(long, value_name = "N", value_parser = count)]
    cache_tokens: Option<usize>,
    /// The most prompt tokens in one step
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = count)]
    prefill_chunk: usize,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let start = Instant::now();
    let api_key = args.api_key.clone().or_else(|| Some(std::env::var_os("NIBBLE_API_KEY")?.to_string_lossy().into()));
    let api_key = api_key.map(|key| key.trim().to_owned());
    // It is more likely a variable that was never set than a wish for no key.
    ensure!(api_key.as_deref() != Some(""), "the API key is empty; to serve without one, leave it out");
    let model = args.cache.apply(args.common.open_model()?)?;
    args.context.map(|context| model.check_length(context)).transpose()?;
    let tokenizer = Tokenizer::exists_for(&model).then(|| Tokenizer::open(&model, false)).transpose()?;

    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let listener = TcpListener::bind((host, port)).with_context(|| format!("cannot listen on {host}, port {port}"))?;
    let address = listener.local_addr()?;
    if api_key.is_none() && !address.ip().to_canonical().is_loopback() {
        say!("warning: anyone who can reach {address} can use the model; set --api-key");
    }
    allow_many_connections();
    let name = args.served_model_name.clone().unwrap_or_else(|| args.common.model.to_string_lossy().into());
    let config = Config { name, api_key, most_sequences: args.queue, log: |line| say!("{line}") };
    let server = Server::start(listener, Frontend::new(model.clone(), tokenizer), config)?;

    let speculation = args.speculation.open()?;
    let (runtime, plugin) = args.common.start()?;
    let &Args { batch, prefill_chunk, context, cache_tokens, .. } = args;
    let limits = Limits { batch, prefill_chunk, context, cache_tokens, ..Limits::DEFAULT };
    let mut generator = match args.speculation.speculate {
        Some(_) => Generator::speculating(&runtime, &plugin, &model, &args.common.options, limits, speculation)?,
        None => Generator::serving(&runtime, &plugin, &model, &args.common.options, limits)?,
    };
    generator.warm_up()?;
    let (device, context) = (generator.session().stats()?.device_name().to_owned(), generator.context());
    server.run(generator, || {
        let seconds = start.elapsed().as_secs_f64();
        say!("serving at http://{address} on {device}, with a context of {context} tokens, after {seconds:.1} s");
    })
}

/// Each connection is an open file, and a process may usually have only 1,024 unless it asks for more.
fn allow_many_connections() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`. If either fails, the limit stays.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}
