use turnout_wire::Address;

use crate::{APP, ByteSize, SwitchSpec, TransportClass, TransportKind, TransportSpec};

/// What the way to one destination can carry.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Medium {
    pub body_bytes: usize,
    /// For all of a message's attachments together.
    pub attachment_bytes: usize,
    images: bool,
    video: bool,
    /// Whether the bytes are under TLS whenever they leave the machine.
    pub encrypted: bool,
}

impl Medium {
    pub(super) fn to(destination: &Address, switch: &SwitchSpec) -> Self {
        let transport = switch.transport(destination.protocol());
        let (body_bytes, media) = transport.and_then(class).map_or((usize::MAX, true), |class| match class {
            TransportClass::TerrestrialInternet | TransportClass::LocalNetwork => (16 << 20, true),
            TransportClass::Bluetooth => (64 << 10, true),
            TransportClass::Reticulum => (32 << 10, true),
            TransportClass::SatelliteInternet => (32 << 10, false),
            TransportClass::Meshtastic | TransportClass::MeshCore => (237, false),
        });
        let kind = transport.and_then(TransportSpec::kind);
        Self {
            body_bytes: transport
                .and_then(|spec| spec.max_payload_bytes)
                .map_or(body_bytes, ByteSize::as_usize),
            attachment_bytes: kind.map_or(usize::MAX, TransportKind::max_attachment_bytes),
            images: transport.and_then(|spec| spec.allow_images).unwrap_or(media),
            video: transport.and_then(|spec| spec.allow_video).unwrap_or(media),
            encrypted: kind
                .map_or(destination.protocol() == APP, |kind| kind.is_encrypted(destination.endpoint())),
        }
    }

    /// `image` or `video`, if that is what `mime` is and the class bars it.
    pub fn bars(&self, mime: &str) -> Option<&'static str> {
        let (family, _) = mime.split_once('/')?;
        let mut media = [("image", self.images), ("video", self.video)].into_iter();
        media.find(|(name, allowed)| !allowed && family.eq_ignore_ascii_case(name)).map(|(name, _)| name)
    }
}

fn class(spec: &TransportSpec) -> Option<TransportClass> {
    spec.class.or(match spec.name.as_str() {
        "lxmf" => Some(TransportClass::Reticulum),
        "meshtastic" => Some(TransportClass::Meshtastic),
        "meshcore" => Some(TransportClass::MeshCore),
        _ => spec.kind().and_then(TransportKind::default_class),
    })
}
