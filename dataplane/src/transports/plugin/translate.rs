//! Between a plugin's frames and the queue's messages.

use std::time::Duration;

use turnout_wire::{
    Address, AddressError, Bytes, Delivery, Message, Settlement, Text,
    plugin::{self, DeliveryResult, Frame, Inbound, MAX_FRAME_BYTES, Outbound},
};

/// Leaves room in a frame for the endpoint, the kind and the keys.
const MAX_BODY_BYTES: usize = MAX_FRAME_BYTES - (64 << 10);

pub(super) fn capabilities(declared: &plugin::Capabilities) -> turnout_model::Capabilities {
    let max_payload = declared.max_payload.unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64) as usize;
    turnout_model::Capabilities { max_payload: Some(max_payload), attachments: declared.attachments }
}

pub(super) fn inbound(plugin: &str, frame: Inbound) -> Result<(Address, Message), AddressError> {
    let Inbound { endpoint, sender, kind, body, created_at, attachments, priority } = frame;
    let message = Message {
        kind,
        sender,
        attachments,
        content_type: Text::new_static("text/plain; charset=utf-8"),
        priority: priority.and_then(|name| name.parse().ok()).unwrap_or_default(),
        // The sender's clock is no reason to lose a message.
        created_at: created_at.and_then(|time| time.as_nanosecond().try_into().ok()),
        ..Message::new(Bytes::from_owner(body))
    };
    Ok((Address::new(plugin, &endpoint)?, message))
}

/// The encoded `send`, or why no plugin can ever take this delivery.
pub(super) fn outbound(corr: i64, delivery: Delivery) -> Result<Bytes, String> {
    let Message { kind, body, attachments, .. } = delivery.message;
    let send = Outbound {
        corr,
        endpoint: delivery.destination.endpoint().into(),
        kind: if kind.is_empty() { Text::new_static("text") } else { kind },
        body: str::from_utf8(&body)
            .map(Text::new)
            .or(Err("a plugin takes only text, and the body is not UTF-8"))?,
        attachments,
    };
    Frame::Send(send).encode().map_err(|error| error.to_string())
}

/// The protocol has no permanent failure.
pub(super) fn settlement(result: DeliveryResult) -> Settlement {
    if result.delivered {
        return Settlement::Delivered;
    }
    failure(result.detail.as_deref().unwrap_or("the plugin gave no reason"))
}

pub(super) fn failure(detail: impl ToString) -> Settlement {
    Settlement::Failed { detail: detail.to_string(), after: Duration::ZERO }
}
