//! A PUBLISH as a message, and a delivery as a PUBLISH.

use std::time::Duration;

use mqtt_proto::{
    Pid, QosPid, TopicName,
    v5::{Publish, PublishProperties, UserProperty},
};
use turnout_model::{Config, MqttVersion, mqtt_can_carry as can_carry};
use turnout_wire::{Address, Code, Delivery, Fault, Message, Priority};

use crate::http::fields;

pub fn message(protocol: &str, publish: Publish) -> Result<(Address, Message), Fault> {
    let Publish { topic_name, payload, properties, .. } = publish;
    let source = Address::new(protocol, &topic_name).map_err(|error| Fault::new(Code::BadRequest, error))?;
    let given = &properties.user_properties;
    let is_escaped = given.iter().any(|property| (&*property.name, &*property.value) == fields::ESCAPED);
    let mut message = Message::new(payload);
    for property in given {
        let [name, value] = [&property.name, &property.value].map(|text| fields::unescaped(text, is_escaped));
        // The publisher cannot be told of a mistake, so a field that makes no sense is kept as a header.
        if !matches!(fields::read(&mut message, &name, &value), Ok(true)) {
            message.headers.push((name.as_ref().into(), value.as_ref().into()));
        }
    }
    if let Some(seconds) = properties.message_expiry_interval {
        message.ttl = Some(Duration::from_secs(seconds.max(1).into()));
    }
    message.content_type = properties.content_type.as_deref().unwrap_or_default().into();
    // Nothing vouches for a publisher, so it escapes neither the sender limits nor the quotas.
    message.sender = source.endpoint().into();
    message.priority = message.priority.max(Priority::High);
    Ok((source, message))
}

/// Its packet id is yet to be chosen. The error is why no attempt can succeed.
pub fn publish(delivery: &Delivery, config: &Config, version: MqttVersion) -> Result<Publish, String> {
    let topic = Some(delivery.destination.endpoint()).filter(|topic| can_carry(topic));
    let topic =
        topic.and_then(|topic| TopicName::try_from(topic).ok()).ok_or("MQTT cannot carry this topic")?;
    let mut publish = Publish::new(QosPid::Level1(Pid::default()), topic, delivery.message.body.clone());
    if version == MqttVersion::V5 {
        publish.properties = properties(delivery, config)?;
    }
    Ok(publish)
}

fn properties(delivery: &Delivery, config: &Config) -> Result<PublishProperties, String> {
    let message = &delivery.message;
    let mut fields = fields::describe(delivery, config);
    fields.retain(|(name, _)| name != fields::TTL);
    fields.extend(message.headers.iter().map(|(name, value)| {
        let prefix = if fields::is_reserved(name) { fields::HEADER_PREFIX } else { "" };
        (format!("{prefix}{name}").into(), value.to_string())
    }));
    fields::escape_unless(&mut fields, |name, value| can_carry(name) && can_carry(value));
    let own = fields.iter().map(|(name, value)| (&**name, &**value));
    let mut all = own.clone().chain([("content type", &*message.content_type)]);
    if let Some((name, _)) = all.find(|(name, value)| !can_carry(name) || !can_carry(value)) {
        return Err(format!("MQTT cannot carry this message's {name:.60}"));
    }
    let seconds = |ttl: Duration| u32::try_from(ttl.as_millis().div_ceil(1000).max(1)).unwrap_or(u32::MAX);
    Ok(PublishProperties {
        message_expiry_interval: message.ttl.map(seconds),
        content_type: (!message.content_type.is_empty()).then(|| (*message.content_type).into()),
        user_properties: own
            .map(|(name, value)| UserProperty { name: name.into(), value: value.into() })
            .collect(),
        ..PublishProperties::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(destination: &str, message: Message) -> Result<Publish, String> {
        let (source, destination) = ("app:shop".parse().unwrap(), destination.parse().unwrap());
        let delivery = Delivery { receipt: 0, source, route: "r".into(), destination, attempt: 1, message };
        publish(&delivery, &Config::default(), MqttVersion::V5)
    }

    #[test]
    fn headers_come_back_as_they_were_and_cannot_pose_as_fields() {
        for value in ["100%25 plain", "two\nlines \0 \u{ffff} 100%25"] {
            let names = ["Mixed Case", "turnout-hops", "turnout-encoding", "idempotency-key"];
            let headers: Vec<_> = names.iter().map(|name| ((*name).into(), value.into())).collect();
            let original = Message { headers, hops: 3, kind: value.into(), ..Message::default() };
            let publish = sent("mqtt:a", original.clone()).unwrap();
            assert!(publish.properties.user_properties.iter().all(|property| can_carry(&property.value)));
            assert_eq!(message("mqtt", publish).unwrap().1, Message { sender: "a".into(), ..original });
        }
    }

    #[test]
    fn a_publisher_cannot_claim_an_emergency() {
        let publish = sent("mqtt:a", Message { priority: Priority::Emergency, ..Message::default() });
        assert_eq!(message("mqtt", publish.unwrap()).unwrap().1.priority, Priority::High);
    }

    #[test]
    fn a_topic_or_content_type_that_a_broker_would_hang_up_on_is_refused() {
        assert!(sent("mqtt:a\u{fffe}", Message::default()).unwrap_err().contains("topic"));
        let odd = Message { content_type: "a\nb".into(), ..Message::default() };
        assert!(sent("mqtt:a", odd).unwrap_err().contains("content type"));
    }
}
