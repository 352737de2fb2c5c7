//! `turnout bench`

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use turnout_workload::{Work, turnout};

use super::connect::Connect;

#[derive(Debug, clap::Args)]
pub struct Bench {
    /// Bytes in each message
    #[arg(long, value_name = "BYTES", default_value_t = 128)]
    size: usize,
    /// How many messages to send
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    count: u32,
    /// How many may be unacknowledged at once
    #[arg(long, value_name = "N", default_value_t = 2000)]
    window: u32,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let work = Work::new(self.size, self.count, self.window);
        work.check()?;
        let (publisher, consumer) = turnout::connect(self.connect.options()?, work).await?;
        // It draws on standard error, and only if that is a terminal.
        let bar = ProgressBar::new(work.count.into())
            .with_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {eta} left")?)
            .with_finish(ProgressFinish::AndClear);
        let report =
            turnout_workload::run(work, publisher, consumer, move |done| bar.set_position(done.into()))
                .await?;
        let text = if self.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}
