//! The HTTP API, and the pages beside it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::access::{self, Listener};
use super::error::ControlError;
use super::jobs::Jobs;
use super::metrics;
use super::registry::{Role, Wanted};
use crate::config::PipelineFile;
use crate::dead_letter::Filter;
use crate::model::{Reason, Tag};
use crate::ops::browse;
use crate::run::Job;

const MAX_BODY_BYTES: usize = 256 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(30);
const MAX_LETTERS: usize = 100;
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
/// Each with its path and type.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];

struct Api {
    jobs: Jobs,
    token: String,
}

type App = State<Arc<Api>>;
type Name = Path<String>;
type Selected = Query<Selection>;

/// Shows the job that this process runs, for as long as the process lasts.
pub fn show_job(listener: Listener, file: PipelineFile) {
    tokio::spawn(async {
        tracing::error!("{}", answer(listener, Jobs::Own(Box::new(file))).await)
    });
}

pub async fn answer(listener: Listener, jobs: Jobs) -> ControlError {
    let app = Arc::new(Api { jobs, token: listener.token });
    let api = Router::new()
        .route("/jobs", get(list).post(create))
        .route("/jobs/{name}", get(show).put(update).delete(remove))
        .route("/jobs/{name}/pause", post(|app, name| turn(app, name, Wanted::Paused)))
        .route("/jobs/{name}/resume", post(|app, name| turn(app, name, Wanted::Running)))
        .route("/jobs/{name}/letters", get(letters))
        .route("/jobs/{name}/replay", post(replay))
        .layer(middleware::from_fn_with_state(app.clone(), guard));
    let mut all = Router::new()
        .nest("/api/v1", api)
        .route("/metrics", get(measure))
        .route("/healthz", get(health));
    for (path, kind, contents) in FILES {
        let headers =
            [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)];
        all = all.route(path, get((headers, contents)));
    }
    let ended = axum::serve(listener.socket, all.with_state(app)).await;
    ControlError::Failed(format!("the server stopped listening: {ended:?}"))
}

async fn guard(State(app): App, request: Request, next: Next) -> Response {
    match access::admit(&app.token, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => app.reply(StatusCode::OK, Err(error)),
    }
}

impl Api {
    fn reply(&self, success: StatusCode, result: Result<Json, ControlError>) -> Response {
        let no_store = [(header::CACHE_CONTROL, "no-store")];
        let error = match result {
            Ok(body) => return (success, no_store, axum::Json(body)).into_response(),
            Err(error) => error,
        };
        let mut body = json!({"error": error.to_string()});
        let status = match error {
            ControlError::Malformed(_) => StatusCode::BAD_REQUEST,
            ControlError::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            ControlError::Unauthorized => StatusCode::UNAUTHORIZED,
            ControlError::Forbidden(_) => StatusCode::FORBIDDEN,
            ControlError::NoJob(_) => StatusCode::NOT_FOUND,
            ControlError::Conflict(_) => StatusCode::CONFLICT,
            ControlError::Usage(_) => StatusCode::UNPROCESSABLE_ENTITY,
            ControlError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            ControlError::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
            ControlError::Refused(findings) => {
                body["findings"] = json!(findings);
                StatusCode::UNPROCESSABLE_ENTITY
            }
        };
        self.jobs.redact(&mut body);
        (status, axum::Json(body)).into_response()
    }

    /// Replies with the job once the work has succeeded.
    async fn job_after(&self, success: StatusCode, work: Result<String, ControlError>) -> Response {
        let shown = async { Ok(self.jobs.show(&work?).await?.to_json(&self.jobs)) };
        self.reply(success, shown.await)
    }
}

async fn pipeline(body: Body) -> Result<String, ControlError> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Submission {
        pipeline: String,
    }
    let bytes =
        tokio::time::timeout(BODY_PATIENCE, axum::body::to_bytes(body, MAX_BODY_BYTES)).await;
    let bytes = bytes.map_err(|_| ControlError::Malformed("the body did not arrive".into()))?;
    let bytes = bytes.map_err(|_| ControlError::TooLarge(MAX_BODY_BYTES))?;
    serde_json::from_slice(&bytes).map(|Submission { pipeline }| pipeline).map_err(|error| {
        ControlError::Malformed(format!("{error}; send {{\"pipeline\": \"<TOML>\"}}"))
    })
}

async fn list(State(app): App) -> Response {
    let jobs: Vec<Json> = app.jobs.list().await.iter().map(|job| job.to_json(&app.jobs)).collect();
    let editable = app.jobs.runner().is_ok_and(|runner| runner.registry.view().leads());
    app.reply(StatusCode::OK, Ok(json!({"jobs": jobs, "editable": editable})))
}

async fn show(State(app): App, Path(name): Name) -> Response {
    app.job_after(StatusCode::OK, Ok(name)).await
}

async fn create(State(app): App, body: Body) -> Response {
    let created = async { app.jobs.create(&pipeline(body).await?).await };
    app.job_after(StatusCode::CREATED, created.await).await
}

async fn update(State(app): App, Path(name): Name, body: Body) -> Response {
    let updated = async { app.jobs.update(&name, &pipeline(body).await?).await }.await;
    app.job_after(StatusCode::OK, updated.map(|()| name)).await
}

async fn turn(State(app): App, Path(name): Name, state: Wanted) -> Response {
    let turned = app.jobs.turn(&name, state).await;
    app.job_after(StatusCode::OK, turned.map(|()| name)).await
}

async fn remove(State(app): App, Path(name): Name) -> Response {
    let removed = app.jobs.remove(&name).await;
    app.reply(StatusCode::OK, removed.map(|()| json!({"name": name})))
}

/// Which letters a call is about.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    tag: Option<Tag>,
    reason: Option<Reason>,
    table: Option<String>,
    limit: Option<usize>,
}

impl Selection {
    fn filter(self) -> Filter {
        let (reasons, tables) =
            (self.reason.into_iter().collect(), self.table.into_iter().collect());
        Filter { reasons, tables, ..Filter::of(&[self.tag.unwrap_or(Tag::Severe)]) }
    }
}

async fn letters(State(app): App, Path(name): Name, Query(selection): Selected) -> Response {
    let read = async {
        let (limit, mut found) = (selection.limit.unwrap_or(20).clamp(1, MAX_LETTERS), Vec::new());
        browse::letters(&app.jobs.file(&name)?, &selection.filter(), |letter| {
            // As text, since a JSON reader would round the row's wide numbers.
            found.push(letter.line());
            if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
        .await?;
        let mut body = json!({"letters": found});
        app.jobs.redact(&mut body);
        Ok(body)
    };
    app.reply(StatusCode::OK, read.await)
}

async fn replay(State(app): App, Path(name): Name, Query(selection): Selected) -> Response {
    let replayed = async {
        // With no run to hand the work to, it would be done inside the server.
        if !app.jobs.show(&name).await?.status.is_ok_and(|status| status.running) {
            let message = format!("job {name} is not running; resume it first");
            return Err(ControlError::Conflict(message));
        }
        Ok(Job::new(app.jobs.file(&name)?).replay_matching(selection.filter()).await?)
    }
    .await;
    app.job_after(StatusCode::OK, replayed.map(|_| name)).await
}

async fn measure(State(app): App) -> Response {
    let kind = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (kind, metrics::render(&app.jobs.list().await)).into_response()
}

async fn health(State(app): App) -> Response {
    let role = match app.jobs.runner().map(|runner| runner.registry.view()) {
        Err(_) => Ok("job"),
        Ok(view) if view.leads() => Ok("leader"),
        Ok(view) if matches!(view.role, Role::Standby { .. }) => Ok("standby"),
        Ok(_) => Err(ControlError::Unavailable("the lease cannot be renewed".into())),
    };
    app.reply(StatusCode::OK, role.map(|role| json!({"role": role})))
}
