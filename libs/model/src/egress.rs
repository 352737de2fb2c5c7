//! What is sent for a delivery that has come due. This is the only code that alters a message.

use std::time::Duration;

use turnout_wire::{Attachment, Code, Fault, Message};

use crate::{
    AttachmentRule, ByteSize, DROPPED_HEADER, Facts, RenderSpec, Tag, Target, alias, oversize_note,
    render::{OMITTED_NOTE, constrained_note, truncate_bytes, truncate_chars},
};

/// What the receiver says that it can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub max_payload: Option<usize>,
    pub attachments: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { max_payload: None, attachments: true }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Changes {
    pub truncated: bool,
    pub tagged: bool,
    /// For any reason.
    pub attachments_removed: u32,
    /// Those among them that were images or video barred by the transport's class.
    pub demoted: u32,
}

/// The tightest of all that applies to one delivery.
struct Limits<'a> {
    body_bytes: usize,
    /// The Policy that `body_bytes` comes from, if it is not the destination's own.
    body_policy: Option<&'a str>,
    policy_rejects_attachments: bool,
    policy_attachment_bytes: usize,
    takes_attachments: bool,
}

impl Target {
    /// `Ok(None)` means that the message is sent as it is, and `Err` that it is a dead letter.
    #[inline]
    pub fn egress(
        &self,
        facts: &Facts,
        age: Duration,
        capabilities: Capabilities,
    ) -> Result<Option<(Message, Changes)>, Fault> {
        let mut limits = Limits {
            body_bytes: capabilities.max_payload.unwrap_or(usize::MAX).min(self.medium.body_bytes),
            body_policy: None,
            policy_rejects_attachments: false,
            policy_attachment_bytes: usize::MAX,
            takes_attachments: capabilities.attachments,
        };
        if self.has_policies() {
            self.apply_policies(facts, age, &mut limits)?;
        }
        let message = facts.message;
        match self.route.spec.render {
            Some(render) => self.rendered(facts, render, &limits),
            None if message.body.len() > limits.body_bytes => Err(too_large(message, &limits)),
            None if message.attachments.is_empty() => Ok(None),
            None => self.without_barred_attachments(message, &limits),
        }
    }

    fn apply_policies<'a>(
        &'a self,
        facts: &Facts,
        age: Duration,
        limits: &mut Limits<'a>,
    ) -> Result<(), Fault> {
        let mut expired = None;
        for policy in self.policies() {
            if !self.is_under(policy, facts)? {
                continue;
            }
            let (name, rules) = (&policy.name, &policy.rules);
            let denied = |why| Err(Fault::new(Code::PolicyDenied, format!("Policy {name} {why}")));
            if policy.is_invalid {
                // A hold covers the Route's present sources; this message is from an earlier one.
                return denied("is invalid, and could match this delivery".to_owned());
            }
            if rules.deny {
                return denied("denies this delivery".to_owned());
            }
            if rules.drop_kinds.iter().any(|kind| facts.message.kind == kind.as_str()) {
                return denied(format!("drops the kind {:?}", &*facts.message.kind));
            }
            if let Some(ttl) = rules.ttl.filter(|ttl| ttl.0 < age) {
                expired = Some(Fault::new(Code::TtlExpired, format!("Policy {name} has a ttl of {ttl}")));
            }
            if let Some(cap) =
                rules.max_payload.map(ByteSize::as_usize).filter(|cap| *cap < limits.body_bytes)
            {
                (limits.body_bytes, limits.body_policy) = (cap, Some(name.as_str()));
            }
            if let Some(cap) = rules.max_attachment_bytes {
                limits.policy_attachment_bytes = limits.policy_attachment_bytes.min(cap.as_usize());
            }
            limits.policy_rejects_attachments |= rules.attachments == AttachmentRule::Reject;
        }
        expired.map_or(Ok(()), Err)
    }

    /// With no text to carry a note, only a Policy may take an attachment away.
    fn without_barred_attachments(
        &self,
        message: &Message,
        limits: &Limits,
    ) -> Result<Option<(Message, Changes)>, Fault> {
        let is_allowed = |file: &&Attachment| {
            !limits.policy_rejects_attachments && file.data.len() <= limits.policy_attachment_bytes
        };
        let kept = message.attachments.iter().filter(is_allowed);
        let refused = |code, what: &str| {
            let advice = "give the Route a render block, or remove them with a Policy";
            Err(Fault::new(code, format!("{} cannot take {what}: {advice}", self.destination)))
        };
        let (mut count, mut bytes) = (0, 0);
        for file in kept.clone() {
            if !limits.takes_attachments {
                return refused(Code::UnsupportedCapability, "attachments");
            }
            if let Some(medium) = self.medium.bars(&file.mime) {
                return refused(Code::UnsupportedCapability, &format!("{medium} attachments"));
            }
            count += 1;
            bytes += file.data.len();
        }
        if bytes > self.medium.attachment_bytes {
            return refused(Code::PayloadTooLarge, &format!("{bytes} bytes of attachments"));
        }
        let removed = message.attachments.len() - count;
        Ok((removed > 0).then(|| {
            let changes = Changes { attachments_removed: removed as u32, ..Changes::default() };
            (Message { attachments: kept.cloned().collect(), ..message.clone() }, changes)
        }))
    }

    fn rendered(
        &self,
        facts: &Facts,
        render: RenderSpec,
        limits: &Limits,
    ) -> Result<Option<(Message, Changes)>, Fault> {
        let message = facts.message;
        let body = str::from_utf8(&message.body).map_err(|_| {
            let why = format!("Route {} has a render block, and the body is not UTF-8 text", self.route.name);
            Fault::new(Code::UnsupportedCapability, why)
        })?;
        let mut changes = Changes::default();

        let mut text = [body, message.header(DROPPED_HEADER).map_or("", |notes| notes)].concat();
        changes.truncated = truncate_chars(&mut text, render.max_chars as usize);
        let attachments = self.attachments_with_notes(message, limits, &mut text, &mut changes);
        if render.tag == Tag::Alias {
            let alias = alias(facts.alias_key, facts.source, &message.sender, &self.route.name);
            text.insert_str(0, &format!("[{alias}]\n"));
            changes.tagged = true;
        }
        changes.truncated |= truncate_bytes(&mut text, limits.body_bytes);
        if changes == Changes::default() && text == body && message.sender.is_empty() {
            return Ok(None);
        }

        // An alias would hide nothing if the sender travelled beside it.
        let mut rendered =
            Message { body: text.into(), attachments, sender: Default::default(), ..message.clone() };
        rendered.headers.retain(|(name, _)| name != DROPPED_HEADER);
        // JSON with a tag before it, or its end cut off, is no longer JSON.
        if !rendered.content_type.is_empty() && !rendered.content_type.starts_with("text/") {
            rendered.content_type = "text/plain; charset=utf-8".into();
        }
        Ok(Some((rendered, changes)))
    }

    fn attachments_with_notes(
        &self,
        message: &Message,
        limits: &Limits,
        text: &mut String,
        changes: &mut Changes,
    ) -> Vec<Attachment> {
        let mut kept = Vec::new();
        let mut room = self.medium.attachment_bytes;
        for file in &message.attachments {
            let size = file.data.len();
            let note = if limits.policy_rejects_attachments || !limits.takes_attachments {
                OMITTED_NOTE.to_owned()
            } else if let Some(medium) = self.medium.bars(&file.mime) {
                changes.demoted += 1;
                constrained_note(medium, &file.filename)
            } else if size > limits.policy_attachment_bytes {
                oversize_note(&file.filename, size, limits.policy_attachment_bytes)
            } else if size > room {
                oversize_note(&file.filename, size, self.medium.attachment_bytes)
            } else {
                room -= size;
                kept.push(file.clone());
                continue;
            };
            text.push_str(&note);
            changes.attachments_removed += 1;
        }
        kept
    }
}

#[cold]
fn too_large(message: &Message, limits: &Limits) -> Fault {
    let whose = limits.body_policy.map_or("the destination".to_owned(), |name| format!("Policy {name}"));
    let (size, cap) = (message.body.len(), limits.body_bytes);
    Fault::new(Code::PayloadTooLarge, format!("a body of {size} bytes is over the {cap} that {whose} allows"))
}
