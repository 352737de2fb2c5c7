//! `turnout trace`.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use indicatif::HumanBytes;
use turnout_wire::Priority;

use super::{Common, queue::note};
use crate::{
    admin::queue::Trace,
    cli::output::{self, moment, number, or_empty},
    engine::State,
};

#[derive(clap::Args)]
pub struct Options {
    /// The message's id, or the idempotency key that it was published with
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    id: String,
    #[command(flatten)]
    common: Common,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        self.common.report(&self.common.connect().await?.get(&["messages", &self.id], &()).await?, describe)
    }
}

fn describe(trace: &Trace) -> String {
    let is_open = trace.deliveries.iter().any(|one| matches!(one.state, State::Pending | State::Attempting));
    let message = output::fields([
        ("Message", trace.id.to_string()),
        ("Source", trace.source.clone()),
        ("Kind", trace.kind.clone()),
        ("Size", HumanBytes(trace.body_bytes).to_string()),
        ("Created", or_empty((trace.created_at != trace.received_at).then(|| moment(trace.created_at)))),
        ("Received", moment(trace.received_at)),
        ("Expires", or_empty(trace.expires_at.filter(|_| is_open).map(moment))),
    ]);
    if trace.deliveries.is_empty() {
        return format!("{message}\n\nNone of its deliveries is open, a dead letter, or still remembered.");
    }
    let rows = trace.deliveries.iter().map(|delivery| {
        [
            delivery.route.clone(),
            delivery.destination.to_string(),
            or_empty(Priority::from_rank(delivery.priority).filter(|rank| *rank != Priority::Normal)),
            delivery.state.as_str().to_owned(),
            output::age(delivery.updated_at),
            number(delivery.attempts.into()),
            note(delivery),
        ]
    });
    let header = ["ROUTE", "DESTINATION", "PRIORITY", "STATE", "SINCE", "TRIES", "NOTE"];
    format!("{message}\n\n{}", output::table(header, rows))
}
