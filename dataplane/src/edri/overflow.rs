//! What happens to events whose target has no room for them now.
//!
//! They wait in memory for a moment, and meanwhile their sender may go unread. That cannot last for a
//! version 2 sender: its ACKs come on the same socket, so two busy peers would wait for each other. But it
//! keeps every event that we have not ACKed, and sends those again, in order, on its next connection. So
//! we *defer*: read on, let that one target's events go by without an ACK, and end the connection once
//! the target has room. A version 1 sender keeps nothing, but receives while it is unread, so it waits,
//! unless the target is dead.

use std::time::Duration;

use turnout_wire::Code;

/// How long a version 2 sender's events wait in memory.
const TIME_TO_HOLD: Duration = Duration::from_secs(2);
/// A router that is away, or takes nothing, for this long is not waited for.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(10);
/// When nothing shows that there is room again, a resend is the only way to find out.
const TIME_TO_TRY_AGAIN: Duration = Duration::from_secs(30);

/// A refusal that may pass.
#[derive(Debug, Clone, Copy)]
pub struct Blockage {
    pub code: Code,
    /// Since the oldest refused event was read.
    pub waited: Duration,
    /// How long the target has been away or taken nothing.
    pub target_silent: Duration,
    pub mailbox_ttl: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Version1,
    Version2,
    /// Of version 2, on a connection that is ending.
    Leaving,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Remedy {
    Retry,
    Defer,
    Drop,
}

impl Blockage {
    pub fn remedy(&self, sender: Sender) -> Remedy {
        let is_dead =
            matches!(self.code, Code::QueueFull | Code::StoreFull) && self.target_silent >= TIME_TO_GIVE_UP;
        match sender {
            Sender::Version1 if is_dead || self.waited >= self.mailbox_ttl => Remedy::Drop,
            Sender::Version2 if is_dead || self.waited >= TIME_TO_HOLD => Remedy::Defer,
            Sender::Leaving => Remedy::Defer,
            _ => Remedy::Retry,
        }
    }
}

/// How a known target has fared since events for it were first deferred.
#[derive(Debug, Clone, Copy)]
pub struct Recovery {
    pub elapsed: Duration,
    pub taken: u64,
    /// `None` if it is connected and has taken all that it was given.
    pub silent: Option<Duration>,
    pub is_connected: bool,
    pub mailbox_max: u64,
}

impl Recovery {
    /// A resend costs the sender its whole backlog, so it should find a good deal of room.
    pub fn is_worth_a_resend(&self) -> bool {
        let has_room = self.taken >= self.mailbox_max.div_ceil(2) || self.taken > 0 && self.silent.is_none();
        let is_alive = self.is_connected && self.silent.is_none_or(|silent| silent < TIME_TO_GIVE_UP);
        has_room || is_alive && self.elapsed >= TIME_TO_TRY_AGAIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn remedy(sender: Sender, code: Code, waited: u64, silent: u64) -> Remedy {
        Blockage { code, waited: seconds(waited), target_silent: seconds(silent), mailbox_ttl: seconds(3600) }
            .remedy(sender)
    }

    #[test]
    fn a_version_2_event_is_never_dropped_and_never_held_for_long() {
        for code in [Code::QueueFull, Code::StoreFull, Code::Unavailable, Code::RateLimited] {
            assert_eq!(remedy(Sender::Version2, code, 1, 0), Remedy::Retry);
            assert_eq!(remedy(Sender::Version2, code, 2, 0), Remedy::Defer);
            assert_eq!(remedy(Sender::Version2, code, 9999, 9999), Remedy::Defer);
            assert_eq!(remedy(Sender::Leaving, code, 0, 0), Remedy::Defer);
        }
        assert_eq!(remedy(Sender::Version2, Code::QueueFull, 0, 10), Remedy::Defer);
    }

    #[test]
    fn a_version_1_sender_waits_for_anything_but_a_dead_router() {
        assert_eq!(remedy(Sender::Version1, Code::QueueFull, 600, 9), Remedy::Retry);
        assert_eq!(remedy(Sender::Version1, Code::Unavailable, 600, 600), Remedy::Retry);
        assert_eq!(remedy(Sender::Version1, Code::QueueFull, 0, 10), Remedy::Drop);
        assert_eq!(remedy(Sender::Version1, Code::StoreFull, 0, 10), Remedy::Drop);
        assert_eq!(remedy(Sender::Version1, Code::RateLimited, 3600, 0), Remedy::Drop);
    }

    #[test]
    fn a_resend_waits_for_room_and_never_comes_for_a_dead_router() {
        let busy = Recovery {
            elapsed: seconds(1),
            taken: 9,
            silent: Some(seconds(0)),
            is_connected: true,
            mailbox_max: 100,
        };
        assert!(!busy.is_worth_a_resend());
        assert!(Recovery { taken: 50, ..busy }.is_worth_a_resend());
        assert!(Recovery { silent: None, ..busy }.is_worth_a_resend());
        assert!(!Recovery { silent: None, taken: 0, ..busy }.is_worth_a_resend());
        let later = Recovery { elapsed: seconds(30), taken: 0, ..busy };
        assert!(later.is_worth_a_resend());
        assert!(!Recovery { silent: Some(seconds(30)), ..later }.is_worth_a_resend());
        assert!(!Recovery { is_connected: false, ..later }.is_worth_a_resend());
    }
}
