//! `turnout recv`

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tokio::time::timeout;
use turnout_client::{Batch, Client, Flow};
use turnout_wire::{Address, Credit, Delivery, Settlement};

use super::connect::Connect;
use crate::http::JsonDelivery;

/// The most that is asked for and not yet written out.
const AHEAD: Credit = Credit { messages: 256, bytes: 4 << 20 };

#[derive(Debug, clap::Args)]
pub struct Recv {
    /// Your own address, such as app:billing
    address: Address,
    /// Exit after this many messages [default: keep receiving]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit when nothing has come for this long, such as 5s. That is an error if --count is not reached
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Write each whole message as a line of JSON, not just its body
    #[arg(long)]
    json: bool,
    /// Write no newline after a body
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    /// Save attachments in this directory, as ID-NUMBER-NAME
    #[arg(long, value_name = "DIR")]
    save_attachments: Option<PathBuf>,
    /// How long output may be blocked before the switch takes the messages back
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    lease: Duration,
    #[command(flatten)]
    connect: Connect,
}

impl Recv {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        let received = Arc::new(self).receive(&client).await;
        let closed = client.close().await;
        received.and(closed.map_err(Into::into))
    }

    async fn receive(self: Arc<Self>, client: &Client) -> Result<()> {
        let mut subscription = client.subscribe(self.address.clone(), self.lease, Flow::Manual).await?;
        let (wanted, mut asked, mut written) = (self.count.unwrap_or(u64::MAX), 0, 0);
        let mut bytes = AHEAD.bytes;
        while written < wanted {
            let messages = wanted.min(written + u64::from(AHEAD.messages)) - asked;
            subscription.grant(Credit { messages: messages as u32, bytes });
            asked += messages;
            let Ok(batch) = timeout(self.wait.unwrap_or(Duration::MAX), subscription.next()).await else {
                ensure!(self.count.is_none(), "only {written} of {wanted} messages came");
                break;
            };
            let (batch, this) = (batch?, self.clone());
            bytes = Credit::cost_of(&batch.deliveries).bytes;
            written += batch.deliveries.len() as u64;
            // Off the runtime, so that heartbeats go on while a pipe is full.
            tokio::task::spawn_blocking(move || this.write_and_settle(&batch)).await??;
        }
        Ok(())
    }

    fn write_and_settle(&self, batch: &Batch) -> Result<()> {
        let (mut out, on_terminal) = (io::stdout().lock(), io::stdout().is_terminal());
        for (index, delivery) in batch.deliveries.iter().enumerate() {
            if let Err(error) = self.write(delivery, &mut out, on_terminal) {
                batch
                    .settler
                    .settle(batch.deliveries[index..].iter().map(|rest| rest.receipt), Settlement::Released);
                return Err(error);
            }
            batch.settler.settle([delivery.receipt], Settlement::Delivered);
        }
        Ok(())
    }

    fn write(&self, delivery: &Delivery, out: &mut impl Write, on_terminal: bool) -> Result<()> {
        match &self.save_attachments {
            _ if delivery.message.attachments.is_empty() => {}
            Some(directory) => save(delivery, directory)
                .with_context(|| format!("cannot save attachments in {}", directory.display()))?,
            None if self.json => {}
            None => bail!(
                "the next message has attachments, so it stays queued: pass --save-attachments DIR or --json"
            ),
        }
        let mut line = if self.json {
            serde_json::to_vec(&JsonDelivery::from(delivery.clone()))?
        } else {
            delivery.message.body.to_vec()
        };
        if on_terminal {
            line = super::output::escape_lines(&line).into_bytes();
        }
        if !self.raw {
            line.push(b'\n');
        }
        out.write_all(&line).and_then(|()| out.flush()).context("cannot write to standard output")
    }
}

/// Syncs them, since the switch forgets the message next.
fn save(delivery: &Delivery, directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for (number, attachment) in (1..).zip(&delivery.message.attachments) {
        let name = format!(
            "{}-{number}-{}",
            delivery.message.id.unwrap_or_default(),
            harmless(&attachment.filename)
        );
        let mut file = File::create(directory.join(name))?;
        file.write_all(&attachment.data)?;
        file.sync_all()?;
    }
    File::open(directory)?.sync_all()
}

/// The end of a sender's file name, as one path component.
fn harmless(name: &str) -> String {
    let name = name.replace(|letter: char| !letter.is_alphanumeric() && !".-".contains(letter), "_");
    name[name.ceil_char_boundary(name.len().saturating_sub(128))..].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_cannot_leave_the_directory_or_be_too_long() {
        assert_eq!(harmless("../../etc/pass wd"), ".._.._etc_pass_wd");
        assert_eq!(harmless(&format!("{}.pdf", "ž".repeat(500))), format!("{}.pdf", "ž".repeat(62)));
    }
}
