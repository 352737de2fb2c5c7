//! What a pass found, and the writing of it to status and Events.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::{CONCURRENCY, Worker};
use crate::{
    index::Member,
    kubernetes::{ApiError, Kind, ObjectId},
    status::{Fault, Findings, Status},
};

/// How long a pass writes statuses before it looks for changes, unless the pass itself took longer.
/// A revoked key must not wait for ten thousand Routes to be marked.
const STATUS_SLICE: Duration = Duration::from_millis(250);

pub struct Report {
    pub now: Timestamp,
    started: Instant,
    findings: HashMap<ObjectId, Findings>,
    /// Why the config is not live, for every resource with no fault of its own.
    pub not_live: Option<Fault>,
    /// The pods run but did not answer, so what they confirmed before still holds.
    pub earlier_stands: bool,
    pub outcome: Outcome,
}

#[derive(Clone, Copy)]
pub struct Outcome {
    /// Something is worth another try, with backoff.
    pub failed: bool,
    /// When the next pass is due even if nothing changes.
    pub again: Duration,
}

impl Report {
    pub fn new(resync_interval: Duration) -> Self {
        Self {
            now: Timestamp::now(),
            started: Instant::now(),
            findings: HashMap::new(),
            not_live: None,
            earlier_stands: false,
            outcome: Outcome { failed: false, again: resync_interval },
        }
    }

    pub fn on(&mut self, id: &ObjectId) -> &mut Findings {
        self.findings.entry(id.clone()).or_default()
    }

    /// Charges a refused write to `owner`, so that the pass can go on for the others.
    /// A lost race ends the pass instead: what it read is out of date.
    pub fn written<T>(
        &mut self,
        owner: &ObjectId,
        result: Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        match result {
            Err(error) if !error.is_race() => {
                tracing::warn!(%owner, "{error}");
                self.outcome.failed = true;
                self.on(owner).faults.push(Fault::new("ApplyFailed", error));
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn again_in(&mut self, wait: Duration) {
        self.outcome.again = self.outcome.again.min(wait);
    }

    pub fn again_at(&mut self, time: Timestamp) {
        self.again_in(time.duration_since(self.now).try_into().unwrap_or_default());
    }

    fn status_of(&mut self, Member { record, status, .. }: &Member) -> Status {
        let mut findings = self.findings.remove(&record.id).unwrap_or_default();
        // A key can change with no new generation, so this says nothing of a SwitchSecret.
        let confirmed = self.earlier_stands
            && matches!(record.id.kind, Kind::Route | Kind::Policy)
            && status.is_ready_at(record.generation);
        if findings.faults.is_empty() && !confirmed {
            findings.faults.extend(self.not_live.clone());
        }
        status.updated(findings, record.generation, self.now)
    }
}

impl Worker {
    pub(super) async fn write_statuses(&self, members: &[Member], report: &mut Report) {
        let statuses = members.iter().map(|member| (member.clone(), report.status_of(member)));
        let mut changed: Vec<_> = statuses.filter(|(member, status)| *member.status != *status).collect();
        // Somebody is waiting for what they have just applied.
        changed
            .sort_by_key(|(member, _)| member.status.observed_generation == Some(member.record.generation));

        let (total, deadline) = (changed.len(), Instant::now() + report.started.elapsed().max(STATUS_SLICE));
        let in_time = changed.into_iter().take_while(|_| Instant::now() < deadline);
        let writes = stream::iter(in_time).map(|(member, status)| self.write_status(member, status));
        let written: Vec<bool> = writes.buffer_unordered(CONCURRENCY).collect().await;
        if written.contains(&false) {
            report.outcome.failed = true;
        } else if written.len() < total {
            report.again_in(Duration::ZERO);
        }
    }

    async fn write_status(&self, Member { record, status: old, .. }: Member, status: Status) -> bool {
        let (api, index, status) = (&self.context.api, &self.context.index, Arc::new(status));
        index.note_status(&self.switch, &record, status.clone());
        if let Err(error) = api.set_status(&record.id, &record.uid, serde_json::json!(status)).await {
            index.note_status(&self.switch, &record, old);
            let deleted = error.code == Some(404);
            if !deleted {
                tracing::warn!("{error}");
            }
            return deleted;
        }
        for news in status.news(&old) {
            tracing::info!(resource = %record.id, reason = news.reason, note = ?news.note);
            api.announce(&record.id, &record.uid, news.warning, news.reason, news.note).await;
        }
        true
    }
}
