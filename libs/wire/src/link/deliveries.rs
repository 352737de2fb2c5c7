//! A run of deliveries, each written as its difference from the one before.

use bytes::{BufMut, BytesMut};

use super::Load;
use crate::{
    Delivery, Message,
    codec::{DecodeError, Put, Reader},
};

// One bit for each field that is written out. They follow in this order.
const RECEIPT: u8 = 1;
const SOURCE: u8 = 1 << 1;
const ROUTE: u8 = 1 << 2;
const DESTINATION: u8 = 1 << 3;
const ATTEMPT: u8 = 1 << 4;
const ALL: u8 = (ATTEMPT << 1) - 1;

fn changes(previous: &Delivery, next: &Delivery) -> u8 {
    let bit = |bit, changed: bool| if changed { bit } else { 0 };
    bit(RECEIPT, next.receipt != previous.receipt.wrapping_add(1))
        | bit(SOURCE, next.source != previous.source)
        | bit(ROUTE, next.route != previous.route)
        | bit(DESTINATION, next.destination != previous.destination)
        | bit(ATTEMPT, next.attempt != previous.attempt)
}

pub(super) fn encode(deliveries: &[Delivery], out: &mut BytesMut) {
    out.reserve(deliveries.iter().map(|delivery| Load::of(&delivery.message).bytes).sum());
    out.put_number(deliveries.len() as u64);
    let mut previous = None;
    for delivery in deliveries {
        let fields = previous.replace(delivery).map_or(ALL, |previous| changes(previous, delivery));
        out.put_u8(fields);
        if fields & RECEIPT != 0 {
            out.put_number(delivery.receipt);
        }
        if fields & SOURCE != 0 {
            out.put_text(delivery.source.as_str());
        }
        if fields & ROUTE != 0 {
            out.put_text(&delivery.route);
        }
        if fields & DESTINATION != 0 {
            out.put_text(delivery.destination.as_str());
        }
        if fields & ATTEMPT != 0 {
            out.put_number(delivery.attempt.into());
        }
        delivery.message.encode(out);
    }
}

pub(super) fn decode(reader: &mut Reader) -> Result<Vec<Delivery>, DecodeError> {
    let count = reader.count("deliveries", Load::MAX_MESSAGES)?;
    let (mut deliveries, mut load) = (Vec::<Delivery>::with_capacity(count), Load::default());
    for _ in 0..count {
        let (fields, previous) = (reader.byte()?, deliveries.last());
        if fields > ALL || (previous.is_none() && fields != ALL) {
            return Err(DecodeError::Invalid("set of delivery fields"));
        }
        let unchanged = |field| previous.filter(|_| fields & field == 0);
        let delivery = Delivery {
            receipt: unchanged(RECEIPT)
                .map_or_else(|| reader.number(), |last| Ok(last.receipt.wrapping_add(1)))?,
            source: unchanged(SOURCE).map_or_else(|| reader.address(), |last| Ok(last.source.clone()))?,
            route: unchanged(ROUTE).map_or_else(|| reader.text(), |last| Ok(last.route.clone()))?,
            destination: unchanged(DESTINATION)
                .map_or_else(|| reader.address(), |last| Ok(last.destination.clone()))?,
            attempt: unchanged(ATTEMPT).map_or_else(|| reader.number(), |last| Ok(last.attempt))?,
            message: Message::default(),
        };
        let message = &mut deliveries.push_mut(delivery).message;
        message.fill(reader)?;
        load.admit(message)?;
    }
    Ok(deliveries)
}
