//! The variables of a `when`, and how each is read from a delivery.

use std::{any::Any, collections::HashMap};

use cel::{
    Env, ExecutionError,
    common::{
        types::{self, CelBool, CelInt, CelList, CelMap, CelMapKey, CelString},
        value::{CowVal, StaticVal, Val},
    },
    context::VariableResolver,
};
use regex_lite::Regex;
use turnout_wire::{Message, Priority};

use crate::{Facts, Target, alias};

pub(crate) struct Scope<'a> {
    pub target: &'a Target,
    pub facts: &'a Facts<'a>,
    pub priority: Priority,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Variable {
    Text(for<'a> fn(&'a Scope<'a>) -> &'a str),
    Int(fn(&Scope) -> i64),
    Bool(fn(&Scope) -> bool),
    Alias,
    Headers,
    Attachments,
}

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
const DAY_MS: i64 = 24 * HOUR_MS;

pub(super) const VARIABLES: &[(&str, Variable)] = {
    use Variable::{Bool, Int, Text};
    &[
        ("source", Text(|scope| scope.facts.source.as_str())),
        ("source.protocol", Text(|scope| scope.facts.source.protocol())),
        ("source.endpoint", Text(|scope| scope.facts.source.endpoint())),
        ("sender", Text(|scope| &scope.facts.message.sender)),
        ("alias", Variable::Alias),
        ("kind", Text(|scope| &scope.facts.message.kind)),
        ("priority", Text(|scope| scope.priority.as_str())),
        ("size", Int(|scope| int(scope.facts.message.size()))),
        ("contentType", Text(|scope| &scope.facts.message.content_type)),
        ("hops", Int(|scope| scope.facts.message.hops.into())),
        ("headers", Variable::Headers),
        ("attachments", Variable::Attachments),
        ("route", Text(|scope| &scope.target.route.name)),
        ("destination", Text(|scope| scope.target.destination.as_str())),
        ("destination.protocol", Text(|scope| scope.target.destination.protocol())),
        ("destination.endpoint", Text(|scope| scope.target.destination.endpoint())),
        ("destination.encrypted", Bool(|scope| scope.target.medium.encrypted)),
        ("destination.connected", Bool(|scope| scope.facts.destination.connected)),
        ("destination.backlog", Int(|scope| int(scope.facts.destination.backlog))),
        ("destination.retrying", Int(|scope| int(scope.facts.destination.retrying))),
        ("time.unix", Int(|scope| scope.facts.now_ms.div_euclid(1000))),
        ("time.hour", Int(|scope| scope.facts.now_ms.rem_euclid(DAY_MS) / HOUR_MS)),
        ("time.minute", Int(|scope| scope.facts.now_ms.rem_euclid(HOUR_MS) / MINUTE_MS)),
        // Sunday is 0, as in CEL, and the epoch was a Thursday.
        ("time.weekday", Int(|scope| (scope.facts.now_ms.div_euclid(DAY_MS) + 4).rem_euclid(7))),
    ]
};

fn int(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

#[derive(Debug)]
pub(super) enum Input {
    Variable(Variable),
    /// `headers.NAME`, which spares building the whole map.
    Header(String),
    HasHeader(String),
    Pattern(Pattern),
}

impl Input {
    /// The identifier that stands for an input. CEL's syntax cannot spell it.
    pub fn identifier(index: usize) -> String {
        format!("#{index}")
    }
}

pub(super) struct Inputs<'a> {
    pub inputs: &'a [Input],
    pub scope: &'a Scope<'a>,
}

impl Inputs<'_> {
    pub fn input(&self, identifier: &str) -> Option<&Input> {
        self.inputs.get(identifier.strip_prefix('#')?.parse::<usize>().ok()?)
    }
}

impl VariableResolver for Inputs<'_> {
    fn resolve<'b>(&'b self, identifier: &str) -> Option<CowVal<'b, 'b>> {
        let Scope { target, facts, .. } = self.scope;
        let message = facts.message;
        Some(match self.input(identifier)? {
            Input::Variable(Variable::Text(read)) => CowVal::owned(CelString::from(read(self.scope))),
            Input::Variable(Variable::Int(read)) => CowVal::owned(CelInt::from(read(self.scope))),
            Input::Variable(Variable::Bool(read)) => CowVal::owned(CelBool::from(read(self.scope))),
            Input::Variable(Variable::Alias) => {
                let alias = alias(facts.alias_key, facts.source, &message.sender, &target.route.name);
                CowVal::owned(CelString::from(alias))
            }
            Input::Variable(Variable::Headers) => CowVal::owned(headers(message)),
            Input::Variable(Variable::Attachments) => CowVal::owned(attachments(message)),
            Input::Header(name) => CowVal::owned(CelString::from(&**message.header(name)?)),
            Input::HasHeader(name) => CowVal::owned(CelBool::from(message.header(name).is_some())),
            Input::Pattern(pattern) => CowVal::Borrowed(pattern),
        })
    }
}

fn text(text: &str) -> Box<dyn Val + '_> {
    Box::new(CelString::from(text))
}

fn headers(message: &Message) -> CelMap<'_> {
    // Reversed, so that the first of a repeated header wins, as it does when one is read by name.
    let headers = message.headers.iter().rev().map(|(name, value)| (CelMapKey::from(&**name), text(value)));
    headers.collect::<HashMap<_, _>>().into()
}

fn attachments(message: &Message) -> CelList<'_> {
    let files = message.attachments.iter().map(|file| {
        let fields = HashMap::from([
            (CelMapKey::from("filename"), text(&file.filename)),
            (CelMapKey::from("mime"), text(&file.mime)),
            (CelMapKey::from("size"), Box::new(CelInt::from(int(file.data.len())))),
        ]);
        Box::new(CelMap::from(fields)) as Box<dyn Val>
    });
    files.collect::<Vec<_>>().into()
}

/// What `matches` becomes once its pattern is compiled.
pub(super) const MATCHES: &str = "@matches";
/// Matching takes time in proportion to the text times the pattern, so both are bounded.
const MAX_MATCHED_BYTES: usize = 1024;
const MAX_PATTERN_BYTES: usize = 16 * 1024;

#[derive(Debug, Clone)]
pub(super) struct Pattern(Regex);

impl Pattern {
    pub fn compile(pattern: &str) -> Result<Self, String> {
        let regex =
            regex_lite::RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).nest_limit(16).build();
        regex.map(Self).map_err(|error| format!("the pattern {pattern:?} cannot be used: {error}"))
    }
}

static PATTERN_TYPE: types::Type = types::Type::simple_type(types::Kind::Opaque, "pattern");

impl StaticVal for Pattern {}

impl Val for Pattern {
    fn get_type(&self) -> &types::Type {
        &PATTERN_TYPE
    }

    fn cel_type() -> &'static types::Type {
        &PATTERN_TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

pub(super) fn add_matches(env: &mut Env) {
    env.add_overload(MATCHES, MATCHES, vec![types::STRING_TYPE, types::DYN_TYPE], |arguments| {
        let text = arguments.first().and_then(|text| text.downcast_ref::<CelString>());
        let pattern = arguments.get(1).and_then(|pattern| pattern.downcast_ref::<Pattern>());
        match text.map(CelString::inner).zip(pattern) {
            Some((text, Pattern(regex))) if text.len() <= MAX_MATCHED_BYTES => {
                Ok(CowVal::owned(CelBool::from(regex.is_match(text))))
            }
            _ => Err(ExecutionError::function_error(
                MATCHES,
                format!("matches() reads at most {MAX_MATCHED_BYTES} bytes"),
            )),
        }
    })
    .expect("no other function has this name");
}
