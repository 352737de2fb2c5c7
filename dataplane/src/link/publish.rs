//! From a client's batch to the future of its answer.

use turnout_wire::{
    Fault, Outcome,
    link::{self, Peer, Reply},
};

use super::{Caller, INTERFACE};
use crate::{
    engine::{Producer, Publish},
    memory::Reservation,
    switch::Switch,
};

/// An error means that the batch may or may not be on disk, which only a resend can find out.
pub fn submit(
    switch: &Switch,
    caller: &Caller,
    batch: link::Publish,
    reservation: Option<Reservation>,
) -> impl Future<Output = Result<Reply, Fault>> + use<> {
    let link::Publish { seq, oldest_unanswered, source, mut messages } = batch;
    let memory = switch.memory.hold(reservation, &messages);
    let (credential, relayed) = (&caller.credential, caller.peer == Peer::Switch);
    let allowed = credential.check(&source);
    let (mut refused, mut place) = (Vec::new(), 0);
    messages.retain_mut(|message| {
        let verdict = allowed.clone().and_then(|()| credential.vet(message, relayed));
        let passes = verdict.map_err(|fault| refused.push((place, fault))).is_ok();
        place += 1;
        passes
    });
    refused.iter().for_each(|(_, fault)| switch.metrics.count_refused_request(INTERFACE, fault.code));
    let stored = (!messages.is_empty()).then(|| {
        switch.engine.try_publish(Publish {
            producer: Some(Producer { id: caller.producer, batch: seq, oldest_unanswered }),
            memory: Some(memory.clone()),
            ..Publish::from_client(credential.client.name.clone(), source, messages)
        })
    });
    async move {
        let outcomes = match stored {
            Some(stored) => stored.await?,
            None => Vec::new(),
        };
        drop(memory);
        Ok(Reply::Outcomes { seq, outcomes: merged(outcomes, refused) })
    }
}

/// Puts each refusal back at its place in the batch.
pub fn merged(outcomes: Vec<Outcome>, refused: Vec<(usize, Fault)>) -> Vec<Outcome> {
    if refused.is_empty() {
        return outcomes;
    }
    let (mut all, mut outcomes) = (Vec::new(), outcomes.into_iter());
    for (place, fault) in refused {
        all.extend(outcomes.by_ref().take(place - all.len()));
        all.push(Outcome::Refused(fault));
    }
    all.extend(outcomes);
    all
}
