//! `turnout dlq`: dead letters, and expired deliveries with them.

use std::{
    io::{self, IsTerminal},
    pin::pin,
};

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::Method;
use turnout_wire::{Fault, Message, Priority, Uuid};

use super::{
    Client, Common,
    queue::{Paging, mention_more},
};
use crate::{
    admin::{
        bulk::{BulkReport, Progress, Selection},
        filter::Filter,
        letters::Letter,
        queue::{Listing, Trace},
    },
    cli::output::{self, age, brief, counted, joined, moment, number, or_empty},
};

const LETTER: &str = "dead letter";
const NONE_MATCHES: &str = "No dead letter matches.";
/// How much of a body `show` prints, unless it is asked for the body alone.
const PREVIEW_BYTES: usize = 4096;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List them, newest first
    List {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        paging: Paging,
        #[command(flatten)]
        filter: Filter,
    },
    /// Count them by Route, destination and reason
    Count(Choice),
    /// Show one, with its message
    Show {
        /// Its number, or the id of its message
        #[arg(value_name = "LETTER")]
        name: Name,
        /// Write only the body: byte for byte, unless to a terminal
        #[arg(long, conflicts_with = "json")]
        body: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Queue them again, oldest first, if the current config lets them through
    Replay(Choice),
    /// Delete them for good
    Purge {
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        choice: Choice,
    },
}

#[derive(clap::Args)]
pub struct Choice {
    /// Numbers of letters, or ids of messages [default: all that pass the filters]
    #[arg(value_name = "LETTER")]
    names: Vec<Name>,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy)]
pub enum Name {
    Letter(u64),
    Message(Uuid),
}

impl std::str::FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.parse().map(Self::Letter).or_else(|_| text.parse().map(Self::Message));
        name.map_err(|_| "give a number from `turnout dlq list`, or a message's id")
    }
}

impl Name {
    /// At least one.
    async fn letters(self, client: &Client) -> Result<Vec<u64>> {
        match self {
            Self::Letter(number) => Ok(vec![number]),
            Self::Message(id) => {
                let trace: Trace = client.get(&["messages", &id.to_string()], &()).await?;
                let letters: Vec<_> =
                    trace.deliveries.iter().filter_map(|delivery| delivery.letter).collect();
                ensure!(!letters.is_empty(), "message {id} has no dead letter: see `turnout trace {id}`");
                Ok(letters)
            }
        }
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List { common, paging, filter } => {
                let listing =
                    paging.list(&common.connect_for(&filter).await?, "dead-letters", &filter).await?;
                common.report(&listing, describe_listing)?;
                if !common.json {
                    mention_more(&listing);
                }
                Ok(())
            }
            Self::Show { name, body, common } => show(name, body, &common).await,
            Self::Count(choice) => {
                choice.common.report(&choice.count().await?.found, |found| match found.matched {
                    0 => NONE_MATCHES.to_owned(),
                    all => format!("{}\n\n{}", describe_kept(found), counted(all, LETTER)),
                })
            }
            Self::Replay(choice) => replay(choice).await,
            Self::Purge { yes, choice } => purge(choice, yes).await,
        }
    }
}

fn describe_listing(listing: &Listing) -> String {
    if listing.deliveries.is_empty() {
        return NONE_MATCHES.to_owned();
    }
    let rows = listing.deliveries.iter().map(|letter| {
        [
            or_empty(letter.letter),
            age(letter.updated_at),
            letter.route.clone(),
            letter.destination.to_string(),
            or_empty(letter.reason),
            brief(&letter.detail),
        ]
    });
    output::table(["LETTER", "AGE", "ROUTE", "DESTINATION", "REASON", "DETAIL"], rows)
}

async fn show(name: Name, only_body: bool, common: &Common) -> Result<()> {
    let client = common.connect().await?;
    let number = match name.letters(&client).await?.as_slice() {
        [only] => only.to_string(),
        several => bail!("that message has the dead letters {}: name one", joined(several)),
    };
    let letter: Letter = client.get(&["dead-letters", &number], &()).await?;
    if common.json {
        return output::print_json(&letter);
    }
    let Letter { delivery, message } = letter;
    let message = message.map(Message::try_from).transpose()?;
    if only_body {
        let Some(Message { body, .. }) = message else { bail!("the stored message is damaged") };
        return match io::stdout().is_terminal() {
            true => output::print(output::escape_lines(body)),
            false => output::write(&body),
        };
    }
    let about = [
        ("Letter", number),
        ("Reason", or_empty(delivery.reason)),
        ("Detail", delivery.detail),
        (
            "Ended",
            format!(
                "{}, after {}",
                moment(delivery.updated_at),
                counted(delivery.attempts.into(), "attempt")
            ),
        ),
        ("Route", delivery.route),
        ("Source", delivery.source),
        ("Destination", delivery.destination.to_string()),
        ("Priority", or_empty(Priority::from_rank(delivery.priority))),
        ("Message", delivery.message_id.to_string()),
        ("Received", moment(delivery.created_at)),
    ];
    output::print(output::fields(about.into_iter().chain(message.iter().flat_map(message_fields))))?;
    output::print(format_args!("\n{}", message.map_or("(the stored message is damaged)".to_owned(), preview)))
}

fn message_fields(message: &Message) -> Vec<(&'static str, String)> {
    let own = [
        ("Kind", &message.kind),
        ("Sender", &message.sender),
        ("Key", &message.key),
        ("Content type", &message.content_type),
    ];
    let headers = message.headers.iter().map(|(name, value)| ("Header", format!("{name}: {value}")));
    let attachments = message.attachments.iter().map(|file| {
        ("Attachment", format!("{} ({}, {})", file.filename, file.mime, HumanBytes(file.data.len() as u64)))
    });
    own.into_iter().map(|(name, value)| (name, value.to_string())).chain(headers).chain(attachments).collect()
}

fn preview(Message { body, .. }: Message) -> String {
    let size = HumanBytes(body.len() as u64);
    match str::from_utf8(&body) {
        Ok("") => "(the body is empty)".to_owned(),
        Ok(text) if text.len() <= PREVIEW_BYTES => output::escape_lines(text),
        Ok(text) => {
            let start = output::escape_lines(&text[..text.floor_char_boundary(PREVIEW_BYTES)]);
            format!("{start}\n(cut short; --body writes all {size})")
        }
        Err(_) => format!("(the body is {size} of binary data, which --body writes)"),
    }
}

/// Letters that were counted, and a selection of them and of none that came later.
struct Counted {
    client: Client,
    selection: Selection,
    found: BulkReport,
}

impl Choice {
    async fn count(&self) -> Result<Counted> {
        let (client, mut letters) = (self.common.connect_for(&self.filter).await?, Vec::new());
        for name in &self.names {
            letters.extend(name.letters(&client).await?.iter().map(u64::to_string));
        }
        let letters = (!letters.is_empty()).then(|| letters.join(","));
        let selection = Selection { filter: self.filter.clone(), letters, through: None, all: true };
        let found = work(&client, Method::GET, "count", &selection, None).await?;
        let filtered = if self.filter.is_empty() { "" } else { " that passes the filters" };
        ensure!(found.missing.is_empty(), "there is no dead letter {}{filtered}", joined(&found.missing));
        Ok(Counted { client, selection: Selection { through: Some(found.through), ..selection }, found })
    }
}

impl Counted {
    async fn act(self, action: &'static str) -> Result<BulkReport> {
        work(&self.client, Method::POST, action, &self.selection, Some(self.found.matched)).await
    }
}

async fn work(
    client: &Client,
    method: Method,
    action: &'static str,
    selection: &Selection,
    total: Option<u64>,
) -> Result<BulkReport> {
    let template = match total {
        Some(_) => "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left",
        None => "{spinner} {msg} {human_pos}",
    };
    let bar = ProgressBar::new(total.unwrap_or(0))
        .with_style(ProgressStyle::with_template(template)?)
        .with_message(action)
        .with_finish(ProgressFinish::AndClear);
    let mut events = pin!(client.events(method, &["dead-letters", action], selection).await?);
    while let Some((name, data)) = events.try_next().await? {
        match name.as_str() {
            "progress" => bar.set_position(serde_json::from_str::<Progress>(&data)?.matched),
            "done" => return Ok(serde_json::from_str(&data)?),
            _ => bail!(serde_json::from_str::<Fault>(&data)?.message),
        }
    }
    bail!("the switch stopped before the {action} was done")
}

fn describe_kept(report: &BulkReport) -> String {
    let rows = report.kept.iter().map(|kept| {
        [
            number(kept.count),
            kept.route.clone(),
            kept.destination.to_string(),
            kept.reason.to_string(),
            brief(&kept.detail),
        ]
    });
    output::table(["COUNT", "ROUTE", "DESTINATION", "REASON", "FOR EXAMPLE"], rows)
}

async fn replay(choice: Choice) -> Result<()> {
    let report = choice.count().await?.act("replay").await?;
    let kept = report.kept.iter().map(|kept| kept.count).sum();
    let printed = choice.common.report(&report, |report| match (report.matched, kept) {
        (0, _) => NONE_MATCHES.to_owned(),
        (_, 0) => format!("Replayed {}.", counted(report.replayed, LETTER)),
        _ => format!(
            "Replayed {}, and kept these:\n\n{}",
            counted(report.replayed, LETTER),
            describe_kept(report)
        ),
    });
    ensure!(kept == 0, "{} could not be replayed", counted(kept, LETTER));
    printed
}

async fn purge(choice: Choice, yes: bool) -> Result<()> {
    let chosen = choice.count().await?;
    if !yes && chosen.found.matched > 0 {
        confirm(&chosen.found)?;
    }
    choice.common.report(&chosen.act("purge").await?, |report| match report.matched {
        0 => NONE_MATCHES.to_owned(),
        _ => format!("Purged {}.", counted(report.purged, LETTER)),
    })
}

fn confirm(found: &BulkReport) -> Result<()> {
    let (letters, terminal) = (counted(found.matched, LETTER), console::Term::stderr());
    ensure!(
        io::stdin().is_terminal() && terminal.is_term(),
        "this would delete {letters} for good, and there is no terminal to ask on: pass --yes"
    );
    terminal.write_str(&format!("{}\n\nDelete {letters} for good? [y/N] ", describe_kept(found)))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was purged");
    Ok(())
}
