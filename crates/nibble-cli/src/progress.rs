//! Progress bars on standard error. They show only on a terminal, and vanish when dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bytes(title: &'static str, total: u64) -> ProgressBar {
    bar(title, total, "{decimal_bytes} of {decimal_total_bytes}")
}

pub fn tokens(title: &'static str, total: usize) -> ProgressBar {
    bar(title, total as u64, "{human_pos} of {human_len} tokens")
}

fn bar(title: &'static str, total: u64, amount: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {amount}, {{eta}} left"));
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    let bar = bar.with_message(title).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
