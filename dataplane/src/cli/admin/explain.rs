//! `turnout explain` and `turnout graph`, which ask a running switch or read manifests.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::HumanBytes;
use turnout_model::{
    ByteSize, Config, ExplainedDelivery, Explanation, GraphFormat, Sample, Verdict, explain, graph,
    idle_destination,
};
use turnout_wire::{Address, Priority, Text};

use super::{Client, Common, or_standard_input};
use crate::{
    admin::{
        explain::{Diagram, GraphQuery, ImaginedAttachment, Question},
        queue::in_words,
    },
    cli::{
        output::{self, counted, joined},
        send::header,
    },
    engine::wall_clock,
    manifests,
};

/// The real key is the store's, so from files an alias is only an example.
const EXAMPLE_ALIAS_KEY: [u8; 32] = [0; 32];
const PREVIEW_CHARS: usize = 200;

#[derive(clap::Args)]
struct Origin {
    /// Use these manifests instead of a running switch: a file, a directory, or -; may be repeated
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    common: Common,
}

impl Origin {
    fn config_in_files(&self) -> Result<Option<Config>> {
        let paths: Vec<_> = self.files.iter().cloned().map(or_standard_input).collect();
        let compile = || manifests::compile_whole(&manifests::parse(&manifests::read(&paths)?)?, None);
        (!paths.is_empty()).then(compile).transpose()
    }

    async fn connect(&self) -> Result<Client> {
        self.common
            .connect()
            .await
            .map_err(|error| anyhow::anyhow!("{error}; or give manifests with -f PATH"))
    }
}

#[derive(clap::Args)]
pub struct Graph {
    #[arg(long, default_value = "mermaid", help = "The diagram's language", value_parser = graph_formats())]
    format: GraphFormat,
    #[command(flatten)]
    origin: Origin,
}

fn graph_formats() -> impl TypedValueParser<Value = GraphFormat> {
    PossibleValuesParser::new(["mermaid", "dot"]).try_map(|name| serde_json::from_value(name.into()))
}

impl Graph {
    pub async fn run(self) -> Result<()> {
        let Self { format, origin } = self;
        let diagram = match origin.config_in_files()? {
            Some(config) => Diagram { format, text: graph(&config, format) },
            None => origin.connect().await?.get(&["graph"], &GraphQuery { format: Some(format) }).await?,
        };
        origin.common.report(&diagram, |diagram| output::escape_lines(diagram.text.trim_end()))
    }
}

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    message: Imagined,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The message")]
struct Imagined {
    /// The address that publishes it, such as app:shop
    #[arg(long, value_name = "ADDRESS")]
    from: Address,
    /// What sort of message it is
    #[arg(long)]
    kind: Option<String>,
    /// The size of its body, such as 300 or 64Ki
    #[arg(long, value_name = "BYTES", conflicts_with = "body")]
    size: Option<ByteSize>,
    /// The body itself
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// emergency, high, normal, bulk or background
    #[arg(long, default_value_t)]
    priority: Priority,
    /// Its own limit on how long it waits, such as 10m
    #[arg(long, value_name = "DURATION")]
    ttl: Option<String>,
    /// Who wrote it
    #[arg(long, value_name = "NAME")]
    sender: Option<String>,
    /// The body's media type
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// How many switches it has already left
    #[arg(long, default_value_t = 0, value_name = "N")]
    hops: u8,
    /// A header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(Text, Text)>,
    /// An attachment, such as image/png=2Mi; may be repeated
    #[arg(long = "attachment", value_name = "TYPE=BYTES", value_parser = attachment)]
    attachments: Vec<ImaginedAttachment>,
}

fn attachment(text: &str) -> Result<ImaginedAttachment> {
    let (mime, size) = text.rsplit_once('=').context("write TYPE=BYTES, such as image/png=2Mi")?;
    let size = size.parse::<ByteSize>().map_err(anyhow::Error::msg)?.as_usize();
    Ok(ImaginedAttachment { mime: mime.to_owned(), size })
}

impl From<Imagined> for Question {
    fn from(flags: Imagined) -> Self {
        Self {
            from: flags.from,
            kind: flags.kind.unwrap_or_default(),
            sender: flags.sender.unwrap_or_default(),
            content_type: flags.content_type.unwrap_or_default(),
            priority: flags.priority,
            ttl: flags.ttl,
            hops: flags.hops,
            headers: flags
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string()))
                .collect(),
            body: flags.body.unwrap_or_default(),
            size: flags.size.map_or(0, ByteSize::as_usize),
            attachments: flags.attachments,
        }
    }
}

impl Explain {
    pub async fn run(self) -> Result<()> {
        let (origin, question) = (self.origin, Question::from(self.message));
        let explanation = match origin.config_in_files()? {
            None => origin.connect().await?.post(&["explain"], &question).await?,
            Some(config) => {
                let when_idle = async |source, message| {
                    let (now_ms, alias_key) = (wall_clock(), &EXAMPLE_ALIAS_KEY);
                    let sample = Sample { source: &source, message: &message, now_ms, alias_key };
                    Ok(explain(&config, &sample, idle_destination))
                };
                let answer = question.answer(config.settings.max_message, when_idle).await;
                answer.map_err(|fault| anyhow::Error::msg(fault.message))?
            }
        };
        origin.common.report(&explanation, describe)
    }
}

fn describe(explanation: &Explanation) -> String {
    let Explanation { refused, deliveries, .. } = explanation;
    let header = ["ROUTE", "DESTINATION", "POLICIES", "RESULT", "DETAIL"];
    let table = (!deliveries.is_empty()).then(|| output::table(header, deliveries.iter().flat_map(rows)));
    let refusal = refused.as_ref().map(|fault| output::escape(&format!("It would be refused. {fault}")));
    table.into_iter().chain(refusal).collect::<Vec<_>>().join("\n\n")
}

fn rows(delivery: &ExplainedDelivery) -> impl Iterator<Item = [String; 5]> {
    let (result, detail, text) = match &delivery.verdict {
        Verdict::Skipped { when } => ("skipped", format!("false: {}", when.trim()), None),
        Verdict::Held { reason } => ("held", reason.clone(), None),
        Verdict::DeadLetter(fault) => ("dead letter", fault.to_string(), None),
        Verdict::Sent { priority, ttl_ms, body_bytes, attachments, changes, text } => {
            let facts = [
                Some(HumanBytes(*body_bytes as u64).to_string()),
                (*attachments > 0).then(|| counted(*attachments as u64, "attachment")),
                Some(format!("priority {priority}")),
                Some(format!("ttl {}", humantime::format_duration(Duration::from_millis(*ttl_ms)))),
            ];
            ("sent", joined(facts.into_iter().flatten().chain(in_words(*changes))), text.as_deref())
        }
    };
    let (route, destination) = (delivery.route.clone(), delivery.destination.to_string());
    let first = [route, destination, joined(&delivery.policies), result.to_owned(), detail];
    let body = text.map(|text| {
        let mut row: [String; 5] = Default::default();
        let start = &text[..text.char_indices().nth(PREVIEW_CHARS).map_or(text.len(), |(at, _)| at)];
        row[4] = format!("\"{start}\"{}", if start == text { "" } else { " and more" });
        row
    });
    std::iter::once(first).chain(body)
}
