//! The usual arrangement: one application, and an agent that traces it.

use crate::{Account, Agent, Journal, Process, Program, Runtime, Span};

pub struct Traced {
    // Declared first, so that it is the first to go when a test fails.
    pub agent: Agent,
    pub app: Process,
}

impl Traced {
    /// Starts `app`, and then the agent with `--pid`.
    pub fn attach(app: Program, options: &[&str]) -> Self {
        let app = Process::start(app);
        Self {
            agent: Agent::attach(&app, options),
            app,
        }
    }

    /// Traces the application through `scenarios`, and then a control call.
    pub fn through(runtime: Runtime, options: &[&str], scenarios: &[&str]) -> Outcome {
        let mut traced = Self::attach(runtime.app(), options);
        let answers = scenarios
            .iter()
            .map(|scenario| traced.app.run(scenario))
            .collect();
        traced.app.run(runtime.control());
        Outcome {
            answers,
            ..traced.finish()
        }
    }

    /// Ends the application, on which the agent must end too, and checks every span.
    pub fn finish(mut self) -> Outcome {
        self.app.finish().assert_success();
        Outcome::checked(self.agent, Some(self.app))
    }
}

/// A finished run in which no span had a wrong parent, and the required calls were found.
pub struct Outcome {
    pub spans: Vec<Span>,
    pub journal: Journal,
    pub account: Account,
    /// What each scenario of [`Traced::through`] answered.
    pub answers: Vec<String>,
    pub agent: Agent,
    app: Option<Process>,
}

impl Outcome {
    /// Ends the application that `agent` runs as its command, and checks every span.
    pub fn of_command(mut agent: Agent) -> Self {
        agent.process.close_input();
        Self::checked(agent, None)
    }

    fn checked(mut agent: Agent, app: Option<Process>) -> Self {
        let report = agent.wait();
        report.exit.assert_success();
        let (spans, account) = (report.spans, report.account);
        let journal = Journal::of(app.as_ref().unwrap_or(&agent.process));
        journal.assert_matches(&spans);
        assert_eq!(
            account.sent,
            spans.len() as u64,
            "the account differs from the output"
        );
        Self {
            spans,
            journal,
            account,
            answers: Vec::new(),
            agent,
            app,
        }
    }

    pub fn app(&self) -> &Process {
        self.app.as_ref().unwrap_or(&self.agent.process)
    }

    /// The full path of `name` in the application's directory.
    pub fn path(&self, name: &str) -> String {
        self.app().path(name).to_str().unwrap().to_owned()
    }

    /// The spans named `call` under the application's spans named `parent`, earliest first.
    pub fn calls(&self, parent: &str, call: &str) -> Vec<&Span> {
        let mut calls = self.children(parent);
        calls.retain(|span| span.name == call);
        calls
    }

    /// The only span named `call` under the application's spans named `parent`.
    #[track_caller]
    pub fn call(&self, parent: &str, call: &str) -> &Span {
        match self.calls(parent, call)[..] {
            [only] => only,
            _ => panic!(
                "expected one {call} under {parent:?}: {:#?}",
                self.children(parent)
            ),
        }
    }

    /// The spans under the application's spans named `parent`, earliest first.
    pub fn children(&self, parent: &str) -> Vec<&Span> {
        let parents: Vec<_> = self
            .journal
            .spans
            .iter()
            .filter(|s| s.name == parent)
            .collect();
        let is_child = |span: &&Span| parents.iter().any(|p| p.id == span.parent_span_id);
        let mut children: Vec<_> = self.spans.iter().filter(is_child).collect();
        children.sort_by_key(|span| span.start);
        children
    }
}
