//! `turnout queue`, and the paging that it shares with `turnout dlq list`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use console::Term;
use indicatif::HumanBytes;
use serde::Serialize;

use super::{Client, Common};
use crate::{
    admin::{
        filter::Filter,
        queue::{Backlog, Delivery, Destinations, ListQuery, Listing, MAX_PAGE, Scope},
    },
    cli::output::{self, age, joined, number, or_empty},
    engine::State,
};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    /// Show it again every second
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    filter: Filter,
}

#[derive(clap::Args)]
pub struct Paging {
    /// The most deliveries to list, newest first
    #[arg(short = 'n', long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    /// Go on from where an earlier listing ended
    #[arg(long)]
    cursor: Option<String>,
}

impl Paging {
    pub async fn list(&self, client: &Client, path: &str, filter: &Filter) -> Result<Listing> {
        let mut listing = Listing { deliveries: Vec::new(), next: self.cursor.clone() };
        loop {
            let wanted = (self.limit as usize).saturating_sub(listing.deliveries.len());
            let limit = Some(wanted.min(MAX_PAGE) as i64);
            let query = ListQuery { filter: filter.clone(), limit, cursor: listing.next.take() };
            let Listing { deliveries, next } = client.get(&[path], &query).await?;
            let is_complete = next.is_none() || deliveries.len() >= wanted;
            listing.deliveries.extend(deliveries);
            listing.next = next;
            if is_complete {
                return Ok(listing);
            }
        }
    }
}

/// On standard error, so that a pipe gets only the table.
pub fn mention_more(listing: &Listing) {
    if let Some(next) = &listing.next {
        output::remark(format_args!("There may be more: raise --limit, or go on with --cursor {next}"));
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum View {
    Listing(Listing),
    Backlogs(Destinations),
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let Filter { state, route, destination, .. } = self.filter.clone();
        ensure!(
            state.is_some() || self.filter == Filter { route, destination, ..Filter::default() },
            "--reason, --older-than and --newer-than filter a listing: add --state, such as --state pending"
        );
        let client = self.common.connect_for(&self.filter).await?;
        if !self.watch {
            let view = self.fetch(&client).await?;
            self.common.report(&view, describe)?;
            if let (View::Listing(listing), false) = (&view, self.common.json) {
                mention_more(listing);
            }
            return Ok(());
        }
        loop {
            let view = self.fetch(&client).await?;
            match Term::stdout().size_checked() {
                _ if self.common.json => output::print_json_line(&view)?,
                Some((height, _)) => redraw(&describe(&view), height.into())?,
                None => output::print(format_args!("{}\n", describe(&view)))?,
            }
            tokio::time::sleep(REFRESH).await;
        }
    }

    async fn fetch(&self, client: &Client) -> Result<View> {
        let Filter { state, route, destination, .. } = &self.filter;
        if state.is_some() {
            return self.paging.list(client, "queue", &self.filter).await.map(View::Listing);
        }
        let scope = Scope { route: route.clone(), destination: destination.clone() };
        client.get(&["destinations"], &scope).await.map(View::Backlogs)
    }
}

/// In one write and over the old text, so that it does not flicker.
fn redraw(text: &str, height: usize) -> Result<()> {
    const HOME: &str = "\x1b[H";
    const CLEAR_LINE: &str = "\x1b[2K";
    const CLEAR_BELOW: &str = "\x1b[J";
    let title = format!("{}  (Ctrl-C to stop)", jiff::Timestamp::now().strftime("%T UTC"));
    let lines = [title.as_str(), ""].into_iter().chain(text.lines()).take(height.saturating_sub(1));
    let page: String = lines.flat_map(|line| [CLEAR_LINE, line, "\n"]).collect();
    output::write(format!("{HOME}{page}{CLEAR_BELOW}").as_bytes())
}

fn describe(view: &View) -> String {
    match view {
        View::Listing(Listing { deliveries, .. }) if deliveries.is_empty() => {
            "No delivery matches.".to_owned()
        }
        View::Listing(Listing { deliveries, .. }) => output::table(
            ["MESSAGE", "AGE", "ROUTE", "DESTINATION", "TRIES", "NOTE"],
            deliveries.iter().map(delivery_row),
        ),
        View::Backlogs(Destinations { destinations, .. }) if destinations.is_empty() => {
            "Nothing is waiting.".to_owned()
        }
        View::Backlogs(Destinations { totals, destinations }) => {
            let header = ["ROUTE", "DESTINATION", "PENDING", "ATTEMPTING", "DEAD", "OLDEST", "NOTE"];
            let bytes = HumanBytes(destinations.iter().map(|backlog| backlog.bytes).sum());
            let table = output::table(header, destinations.iter().map(backlog_row));
            format!("{table}\n\n{}; {bytes} to deliver", by_state(totals))
        }
    }
}

pub fn by_state(totals: &BTreeMap<State, u64>) -> String {
    joined(totals.iter().map(|(state, count)| format!("{} {}", number(*count), state.as_str())))
}

fn backlog_row(backlog: &Backlog) -> [String; 7] {
    let is_absent = backlog.pending > 0 && backlog.receivers == 0 && backlog.attempting == 0;
    let notes = [
        backlog.held.as_ref().map(|why| format!("held: {why}")),
        is_absent.then(|| "no receiver".to_owned()),
        (backlog.retrying > 0).then(|| format!("{} retrying", number(backlog.retrying))),
    ];
    [
        backlog.route.clone(),
        backlog.destination.to_string(),
        number(backlog.pending),
        number(backlog.attempting),
        number(backlog.dead_letters.values().sum()),
        or_empty(backlog.oldest_at.map(age)),
        joined(notes.into_iter().flatten()),
    ]
}

fn delivery_row(delivery: &Delivery) -> [String; 6] {
    [
        delivery.message_id.to_string(),
        age(delivery.created_at),
        delivery.route.clone(),
        delivery.destination.to_string(),
        number(delivery.attempts.into()),
        output::brief(&note(delivery)),
    ]
}

/// What there is to say beyond its state.
pub fn note(delivery: &Delivery) -> String {
    let retry = delivery.next_attempt.filter(|due| *due > jiff::Timestamp::now());
    let notes = [
        delivery.letter.zip(delivery.reason).map(|(letter, reason)| format!("letter {letter}, {reason}")),
        retry.map(|due| format!("next try {}", output::relative(due))),
        Some(joined(&delivery.changes)),
        Some(delivery.detail.clone()),
    ];
    notes.into_iter().flatten().filter(|note| !note.is_empty()).collect::<Vec<_>>().join("; ")
}
