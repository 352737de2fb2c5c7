//! What to type next after a client's error. The client library knows the cause, but not our flags.

use std::io::ErrorKind;

use anyhow::anyhow;
use rustls::CertificateError;
use turnout_client::{Error, net::NetError};
use turnout_wire::Code;

/// Adds a line to the errors that have an ordinary remedy.
pub fn add(error: anyhow::Error) -> anyhow::Error {
    match error.chain().find_map(|cause| cause.downcast_ref()).and_then(remedy) {
        Some(remedy) => anyhow!("{error:#}\nhint: {remedy}"),
        None => error,
    }
}

fn remedy(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Unreachable { cause, .. } if cause.kind() == ErrorKind::ConnectionRefused => {
            "start a switch with `turnout serve -f FILE`, or pass the --server of one that runs"
        }
        Error::NotLinkPort { .. } => "--server takes the switch's --link-port, by default 8900",
        Error::NoKey(_) | Error::KeyRequired(_) => "pass the key of a SwitchSecret with --key-file",
        Error::TlsRequired(_) => "pass it with --ca-file",
        Error::Connection { cause, .. } => match &**cause {
            NetError::Tls(rustls::Error::InvalidCertificate(fault)) => certificate_remedy(fault)?,
            // Behind TLS, the HTTP port and the link client each wait for the other to speak.
            NetError::HandshakeTimeout => {
                "check that --server names the switch's --link-port, by default 8900"
            }
            _ => return None,
        },
        Error::Refused(fault) if fault.code == Code::NoRoute => {
            "the address is the sender's own, and Routes choose the destinations: see `turnout routes`"
        }
        _ => return None,
    })
}

fn certificate_remedy(fault: &CertificateError) -> Option<&'static str> {
    match fault {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            Some("--ca-file is not the certificate that signed the switch's")
        }
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            Some("pass a name from the certificate's subjectAltName with --server-name")
        }
        // What `openssl req -x509` makes by default. rustls has no variant for it.
        CertificateError::Other(other) if other.to_string() == "CaUsedAsEndEntity" => {
            Some("the switch's certificate is marked as a CA: make it with basicConstraints=CA:FALSE")
        }
        _ => None,
    }
}
