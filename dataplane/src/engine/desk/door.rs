//! What a message meets before it is routed: duplicate keys, sender limits and attachment limits.

use turnout_model::{DROPPED_HEADER, budget_note, content_key, is_edri_notices, oversize_note};
use turnout_wire::{Address, Code, Fault, Message, Outcome};

use super::Desk;
use crate::{
    engine::{
        Event, Publish,
        dedup::{Dedup, Key, Scope},
        windows::{HOUR, MINUTE},
    },
    store::{Detached, Millis},
};

/// One of a sender's limits, and what a message takes of it.
pub struct Allowance {
    window: String,
    length: Millis,
    amount: u64,
}

impl Desk {
    /// `salt` is the digest of the source.
    pub fn duplicate_key(
        &self,
        dedup: &Dedup,
        publish: &Publish,
        salt: u64,
        message: &Message,
    ) -> Option<(Scope, Key)> {
        let source = &publish.source;
        let by_content = || {
            message.created_at.is_some()
                || publish.client.is_none()
                    && self.config.transport(source.protocol()).is_some_and(|t| t.dedup_content)
        };
        // The id comes first: over a link many sources arrive as one, and their keys may clash.
        let key = match &message.id {
            Some(id) => dedup.key(salt, id.as_bytes()),
            None if !message.key.is_empty() => dedup.key(salt, message.key.as_bytes()),
            None if by_content() => dedup.key(salt, &content_key(source, message)),
            None => return None,
        };
        Some((if publish.mailbox.is_some() { Scope::Edri } else { Scope::Message }, key))
    }

    /// What the message would take of its sender's limits, unless that is more than is left.
    #[inline]
    pub fn allowances(
        &self,
        dedup: &Dedup,
        publish: &Publish,
        message: &Message,
    ) -> Result<Vec<Allowance>, Fault> {
        let settings = &self.config.settings;
        if settings.sender_messages_per_minute.is_none() && settings.sender_bytes_per_hour.is_none() {
            return Ok(Vec::new());
        }
        let limits = [
            (settings.sender_messages_per_minute.map(u64::from), MINUTE, 1, "messages a minute"),
            (settings.sender_bytes_per_hour, HOUR, message.size() as u64, "bytes an hour"),
        ];
        let mut allowances = Vec::new();
        for (limit, length, amount, unit) in limits {
            let Some(limit) = limit.filter(|_| !is_edri_notices(&publish.source)) else { continue };
            let window = self.sender_window(dedup, publish, message, length);
            if self.windows.used(&window, self.now) + amount > limit {
                let cause = format!("this sender is over its limit of {limit} {unit}");
                return Err(Fault::new(Code::RateLimited, cause));
            }
            allowances.push(Allowance { window, length, amount });
        }
        Ok(allowances)
    }

    fn sender_window(&self, dedup: &Dedup, publish: &Publish, message: &Message, length: Millis) -> String {
        if let Some(client) = &publish.client {
            return format!("{length}/client/{client}");
        }
        let shared = format!("{length}/sender/{}", publish.source.protocol());
        // Hashed, so that senders' names are neither stored nor of unbounded length.
        let own = format!("{shared}/{:x}", dedup.digest(message.sender.as_bytes()));
        if self.windows.has_room_for(&own) {
            return own;
        }
        self.metrics.evicted("sender_windows").inc();
        shared
    }

    /// A message that no Route takes costs its sender as much as one that is accepted.
    pub fn is_charged(refusal: Option<&Fault>) -> bool {
        refusal.is_none_or(|fault| fault.code == Code::NoRoute)
    }

    pub fn spend(&mut self, allowances: &[Allowance]) {
        allowances.iter().for_each(|a| self.windows.spend(&a.window, a.length, a.amount, self.now));
    }

    pub fn refund(&mut self, allowances: &[Allowance]) {
        allowances.iter().for_each(|a| self.windows.refund(&a.window, a.amount));
    }

    /// Returns the content of each attachment that stays. One that does not fit refuses the message, or
    /// becomes a note if the publisher cannot be told. `stored` is the size of those that `is_stored`.
    pub fn screen_attachments<E>(
        &self,
        message: &mut Message,
        can_be_told: bool,
        mut stored: u64,
        is_stored: impl Fn(&Detached) -> Result<bool, E>,
    ) -> Result<Result<Vec<Detached>, Fault>, E> {
        if message.attachments.is_empty() {
            return Ok(Ok(Vec::new()));
        }

        let (settings, mut contents, mut notes) =
            (&self.config.settings, Vec::<Detached>::new(), String::new());
        for attachment in std::mem::take(&mut message.attachments) {
            let (name, size, limit) =
                (&attachment.filename, attachment.data.len(), settings.max_attachment_bytes);
            let content = Detached::new(attachment.data.clone());
            let is_new = !contents.iter().any(|other| other.hash == content.hash) && !is_stored(&content)?;
            let (code, cause, note) = if let Err(fault) = settings.check_attachment(&attachment) {
                (fault.code, fault.message, oversize_note(name, size, limit))
            } else if let Some(budget) =
                settings.attachment_budget.filter(|budget| is_new && stored + size as u64 > *budget)
            {
                let cause =
                    format!("the attachment {name:?} does not fit the switch's budget of {budget} bytes");
                (Code::StoreFull, cause, budget_note(name))
            } else {
                stored += if is_new { size as u64 } else { 0 };
                message.attachments.push(attachment);
                contents.push(content);
                continue;
            };
            if can_be_told {
                return Ok(Err(Fault::new(code, cause)));
            }
            self.metrics.attachments_removed.inc();
            notes.push_str(&note);
        }
        if !notes.is_empty() {
            message.headers.retain(|(name, _)| name != DROPPED_HEADER);
            message.headers.truncate(Message::MAX_HEADERS - 1);
            message.headers.push((DROPPED_HEADER.into(), notes.into()));
        }
        Ok(Ok(contents))
    }

    /// Counts and announces a message that was not accepted.
    pub fn count(&self, source: &Address, outcome: &Outcome) {
        let (reason, detail) = match outcome {
            Outcome::Accepted { .. } => return,
            Outcome::Duplicate { .. } => {
                self.metrics.duplicates.inc();
                ("DUPLICATE", "")
            }
            Outcome::Refused(fault) => {
                self.metrics.count_refused_publish(fault.code);
                (fault.code.as_str(), fault.message.as_str())
            }
        };
        self.announce(|ts| Event::Discard { source: source.clone(), reason, detail: detail.to_owned(), ts });
    }
}
