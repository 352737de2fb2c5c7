//! Counting, replaying and purging dead letters.
//!
//! A job takes only the letters that existed when it began, so one that dies again is not met again.
//! It goes oldest first, which keeps their order, and a page to a turn, so that delivery goes on.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
};

use axum::{
    Json, extract,
    http::{HeaderMap, header::ACCEPT},
    response::{IntoResponse, Response, Sse, sse},
};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use turnout_wire::{Address, Code, Fault, Priority};
use utoipa::{IntoParams, ToSchema};

use super::{Params, filter::Filter, letters};
use crate::{
    engine::{self, Entry},
    http::error::{ApiResult, bad_request},
    store::LaneKey,
    switch::Switch,
};

const EXAMPLES: usize = 10;

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    #[serde(flatten)]
    #[param(ignore)]
    pub filter: Filter,
    /// Only these letters: their numbers, with commas between.
    pub letters: Option<String>,
    /// Only letters up to this number. Pass on that of a count, to act on nothing that came after it.
    pub through: Option<u64>,
    /// A replay or purge with neither a filter nor `letters` needs this to be true.
    #[serde(default)]
    pub all: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct BulkReport {
    /// How many letters were selected.
    pub matched: u64,
    /// No letter with a greater number was looked at.
    pub through: u64,
    pub replayed: u64,
    pub purged: u64,
    /// The selected letters that are still there: in a count all, with the reason they ended for, and
    /// in a replay those that cannot be delivered now, with the reason for that.
    pub kept: Vec<Kept>,
    /// Those of `letters` that do not exist or do not pass the filter.
    pub missing: BTreeSet<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Kept {
    pub route: String,
    pub destination: Address,
    pub reason: Code,
    pub count: u64,
    /// Of the first.
    pub detail: String,
    /// The numbers of the first ten.
    pub letters: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub matched: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Count,
    Replay,
    Purge,
}

struct Job {
    switch: Switch,
    action: Action,
    filter: engine::Filter,
    /// The numbers still to look at, the lowest last.
    ahead: Vec<Range<u64>>,
    /// Queues that were found full. If one drains meanwhile, later letters must not overtake the kept ones.
    full: HashMap<(String, Address), Fault>,
    kept: BTreeMap<(String, Address, Code), Kept>,
    report: BulkReport,
}

fn numbers(list: &str) -> Result<BTreeSet<u64>, Fault> {
    let number = |text: &str| {
        let number = text.trim().parse().ok().filter(|number| *number < u64::MAX);
        number.ok_or_else(|| bad_request(format!("{text:.40?} is not the number of a dead letter")))
    };
    list.split(',').map(number).collect()
}

fn number(entry: &Entry) -> u64 {
    entry.letter.expect("a page of letters holds only letters")
}

fn queue_of(lane: &Arc<LaneKey>) -> (String, Address) {
    (lane.route.to_string(), lane.destination.clone())
}

impl Job {
    async fn begin(switch: Switch, action: Action, selection: Selection) -> Result<Self, Fault> {
        let Selection { filter, letters, through, all } = selection;
        letters::check(&filter)?;
        if action != Action::Count && filter.is_empty() && letters.is_none() && !all {
            return Err(bad_request("the query selects nothing: give a filter, letters, or all=true"));
        }
        let named = letters.as_deref().map(numbers).transpose()?;
        let through = switch.engine.newest_letter().await?.min(through.unwrap_or(u64::MAX));
        let ahead = match &named {
            Some(named) => named.range(..=through).rev().map(|&number| number..number + 1).collect(),
            None => Vec::from([0..through + 1; 1]),
        };
        let report = BulkReport { through, missing: named.unwrap_or_default(), ..BulkReport::default() };
        let (full, kept) = Default::default();
        Ok(Self { switch, action, filter: filter.into(), ahead, full, kept, report })
    }

    /// Does one page, and says whether there was one.
    async fn advance(&mut self) -> Result<bool, Fault> {
        let Some(numbers) = self.ahead.pop() else { return Ok(false) };
        self.work_on(numbers).await.map(|()| true).map_err(|fault| match self.action {
            Action::Count => fault,
            _ => {
                let done = self.report.replayed + self.report.purged;
                Fault::new(fault.code, format!("stopped after {done} letters: {}", fault.message))
            }
        })
    }

    async fn work_on(&mut self, numbers: Range<u64>) -> Result<(), Fault> {
        if self.switch.stopping.is_cancelled() {
            return Err(Fault::new(Code::Unavailable, "the switch is stopping"));
        }
        let (page, rest) = self.switch.engine.letters_in(self.filter.clone(), numbers).await?;
        self.ahead.extend(Some(rest).filter(|rest| !rest.is_empty()));
        self.report.matched += page.len() as u64;
        for entry in &page {
            self.report.missing.remove(&number(entry));
        }
        match self.action {
            Action::Count => page.iter().for_each(|entry| {
                self.keep(entry, entry.reason.expect("a letter has a reason"), &entry.detail);
            }),
            Action::Replay => self.replay(page).await?,
            Action::Purge => {
                self.report.purged += self.switch.engine.purge(page.iter().map(number).collect()).await?;
            }
        }
        Ok(())
    }

    async fn replay(&mut self, page: Vec<Entry>) -> Result<(), Fault> {
        let mut tried = BTreeMap::new();
        for entry in page {
            let full = self.full.get(&queue_of(&entry.lane));
            match full.filter(|_| entry.priority != Priority::Emergency).cloned() {
                Some(fault) => self.keep(&entry, fault.code, &fault.message),
                None => drop(tried.insert(number(&entry), entry)),
            }
        }
        let result = self.switch.engine.replay(tried.keys().copied().collect()).await?;
        self.report.replayed += result.replayed;
        for (number, fault) in result.kept {
            let entry = &tried[&number];
            self.keep(entry, fault.code, &fault.message);
            if fault.code == Code::QueueFull {
                self.full.insert(queue_of(&entry.lane), fault);
            }
        }
        Ok(())
    }

    fn keep(&mut self, entry: &Entry, reason: Code, detail: &str) {
        let (route, destination) = queue_of(&entry.lane);
        let group = self.kept.entry((route.clone(), destination.clone(), reason)).or_insert_with(|| Kept {
            route,
            destination,
            reason,
            count: 0,
            detail: detail.to_owned(),
            letters: Vec::new(),
        });
        group.count += 1;
        if group.letters.len() < EXAMPLES {
            group.letters.push(number(entry));
        }
    }

    fn finish(self) -> BulkReport {
        BulkReport { kept: self.kept.into_values().collect(), ..self.report }
    }

    /// The job runs only as the response is polled, so a client that leaves ends it.
    async fn respond(mut self, request: &HeaderMap) -> ApiResult<Response> {
        let accepted = request.get(ACCEPT).and_then(|accept| accept.to_str().ok());
        if !accepted.is_some_and(|accepted| accepted.contains("text/event-stream")) {
            while self.advance().await? {}
            return Ok(Json(self.finish()).into_response());
        }
        let events = stream::unfold(Some(self), async |job| {
            let (mut job, named) = (job?, |name| sse::Event::default().event(name));
            Some(match job.advance().await {
                Ok(true) => {
                    (named("progress").json_data(Progress { matched: job.report.matched }), Some(job))
                }
                Ok(false) => (named("done").json_data(job.finish()), None),
                Err(fault) => (named("error").json_data(fault), None),
            })
        });
        Ok(Sse::new(events).into_response())
    }
}

#[derive(utoipa::ToResponse)]
#[response(description = "The report. With `Accept: text/event-stream`, it is the data of a last event \
    `done`, after `progress` events with `matched` so far; a failure is an event `error`.")]
#[expect(dead_code, reason = "it only describes the response for OpenAPI")]
struct Reported(BulkReport);

/// Count dead letters by Route, destination and reason
#[utoipa::path(
    get,
    path = "/v1/dead-letters/count",
    operation_id = "count_dead_letters",
    params(Filter, Selection),
    responses((status = 200, response = inline(Reported)))
)]
pub(super) async fn count(
    extract::State(switch): extract::State<Switch>,
    Params(selection): Params<Selection>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    Job::begin(switch, Action::Count, selection).await?.respond(&headers).await
}

/// Queue dead letters again
///
/// Each is checked against the current Routes, Policies and quotas, and gets fresh attempts and TTL.
/// A replayed letter is gone, so asking again adds no copy.
#[utoipa::path(
    post,
    path = "/v1/dead-letters/replay",
    operation_id = "replay_dead_letters",
    params(Filter, Selection),
    responses((status = 200, response = inline(Reported)))
)]
pub(super) async fn replay(
    extract::State(switch): extract::State<Switch>,
    Params(selection): Params<Selection>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    Job::begin(switch, Action::Replay, selection).await?.respond(&headers).await
}

/// Delete dead letters for good
#[utoipa::path(
    post,
    path = "/v1/dead-letters/purge",
    operation_id = "purge_dead_letters",
    params(Filter, Selection),
    responses((status = 200, response = inline(Reported)))
)]
pub(super) async fn purge(
    extract::State(switch): extract::State<Switch>,
    Params(selection): Params<Selection>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    Job::begin(switch, Action::Purge, selection).await?.respond(&headers).await
}
