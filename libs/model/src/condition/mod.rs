//! `when`: a CEL expression, checked when the config compiles and evaluated for each delivery.
//!
//! The `cel` crate parses and evaluates, but has no type checker and no bound on cost, and compiles a
//! regular expression at each use. [`check`] supplies those, and replaces each use of a variable with a
//! numbered [`Input`], so that an evaluation works out only what it reads.

mod check;
mod inputs;

use std::sync::{Arc, LazyLock};

use cel::{Context, Env, ExecutionError, IdedExpr, Value, common::types::CelBool, parser::PrattParser};
pub(crate) use inputs::Scope;
use inputs::{Input, Inputs};

use crate::MAX_EXPRESSION_BYTES;

/// Both the parser and the evaluator recurse this deep.
const MAX_DEPTH: u16 = 32;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    inputs::add_matches(&mut env);
    Arc::new(env)
});

#[derive(Debug)]
pub(crate) struct Condition {
    source: String,
    expression: IdedExpr,
    inputs: Vec<Input>,
}

impl Condition {
    /// Returns `previous` if it was compiled from the same text.
    pub fn compile(source: &str, previous: Option<&Arc<Self>>) -> Result<Arc<Self>, String> {
        if let Some(previous) = previous.filter(|previous| previous.source == source) {
            return Ok(previous.clone());
        }
        if source.len() > MAX_EXPRESSION_BYTES {
            return Err(format!("{} bytes are over the limit of {MAX_EXPRESSION_BYTES}", source.len()));
        }
        let parser = PrattParser::new().max_recursion_depth(MAX_DEPTH);
        let mut expression = parser.parse(source).map_err(|errors| match errors.errors.first() {
            Some(error) => format!("not CEL at {}:{}: {}", error.pos.0, error.pos.1, printable(&error.msg)),
            None => "not CEL".to_owned(),
        })?;
        let inputs = check::check(&mut expression)?;
        Ok(Arc::new(Self { source: source.to_owned(), expression, inputs }))
    }

    /// An error never quotes the message's own values, since it is stored and logged.
    pub fn is_met(&self, scope: &Scope) -> Result<bool, String> {
        let inputs = Inputs { inputs: &self.inputs, scope };
        let mut context = Context::with_env(ENV.clone());
        context.set_variable_resolver(&inputs);
        let value =
            Value::resolve_val(&self.expression, &context).map_err(|error| inputs.describe(&error))?;
        value.downcast_ref::<CelBool>().map(|met| *met.inner()).ok_or_else(|| "it gave no bool".to_owned())
    }
}

impl Inputs<'_> {
    fn describe(&self, error: &ExecutionError) -> String {
        match error {
            ExecutionError::UndeclaredReference(name) => match self.input(name) {
                Some(Input::Header(name)) => {
                    format!("the message has no header {name:?}; test first with {name:?} in headers")
                }
                _ => format!("{name} is unknown"),
            },
            ExecutionError::NoSuchKey(_) => "a map has no such key".to_owned(),
            ExecutionError::IndexOutOfBounds(_) => "a list has no such index".to_owned(),
            ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => {
                "division by zero".to_owned()
            }
            ExecutionError::Overflow(..) => "a number overflowed".to_owned(),
            ExecutionError::FunctionError { function, message } if function == inputs::MATCHES => {
                message.clone()
            }
            ExecutionError::FunctionError { function, .. } => format!("{function}() cannot take that value"),
            _ => "an operator cannot take that value".to_owned(),
        }
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
