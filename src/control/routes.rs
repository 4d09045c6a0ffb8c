//! The HTTP API, and the pages beside it.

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
use super::history::History;
use super::jobs::Jobs;
use super::letters::{self, Selection, Treatment};
use super::metrics;
use super::registry::{Role, Wanted};
use crate::config::PipelineFile;
use crate::model::Finding;

const MAX_BODY_BYTES: usize = 256 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(30);
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each with its path and type.
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", SCRIPT, include_str!("page/page.js")),
    ("/client.js", SCRIPT, include_str!("page/client.js")),
    ("/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/job.js", SCRIPT, include_str!("page/job.js")),
    ("/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/letters.js", SCRIPT, include_str!("page/letters.js")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];

struct Api {
    jobs: Jobs,
    token: String,
    history: History,
}

type App = State<Arc<Api>>;
type Name = Path<String>;
type Selected = Query<Selection>;
/// A job's name, and a key to add to the reply.
type Done = (String, Option<(&'static str, Json)>);

/// Shows the job that this process runs, for as long as the process lasts.
pub fn show_job(listener: Listener, file: PipelineFile, path: String) {
    tokio::spawn(async {
        tracing::error!(
            "{}",
            answer(listener, Jobs::Own(Box::new(file), path, crate::model::Timestamp::now())).await
        )
    });
}

pub async fn answer(listener: Listener, jobs: Jobs) -> ControlError {
    let app = Arc::new(Api { jobs, token: listener.token, history: History::default() });
    let api = Router::new()
        .route("/jobs", get(list).post(create))
        .route("/jobs/{name}", get(show).put(update).delete(remove))
        .route("/jobs/{name}/pause", post(|app, name| turn(app, name, Wanted::Paused)))
        .route("/jobs/{name}/resume", post(|app, name| turn(app, name, Wanted::Running)))
        .route("/jobs/{name}/letters", get(read_letters))
        .route("/jobs/{name}/history", get(history))
        .route("/jobs/{name}/replay", post(|app, name, it| treat(app, name, it, Treatment::Replay)))
        .route(
            "/jobs/{name}/discard",
            post(|app, name, it| treat(app, name, it, Treatment::Discard)),
        )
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
    let ended = tokio::select! {
        ended = axum::serve(listener.socket, all.with_state(app.clone())).into_future() => ended,
        never = app.history.keep(&app.jobs) => match never {},
    };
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
    async fn job_after(&self, success: StatusCode, work: Result<Done, ControlError>) -> Response {
        let shown = async {
            let (name, more) = work?;
            let mut job = self.jobs.show(&name).await?.to_json(&self.jobs);
            if let Some((key, mut value)) = more {
                self.jobs.redact(&mut value);
                job[key] = value;
            }
            Ok(job)
        };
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
    app.job_after(StatusCode::OK, Ok((name, None))).await
}

fn checked(name: String, warnings: Vec<Finding>) -> Done {
    (name, Some(("findings", json!(warnings))))
}

async fn create(State(app): App, body: Body) -> Response {
    let created = async { app.jobs.create(&pipeline(body).await?).await };
    app.job_after(StatusCode::CREATED, created.await.map(|(name, found)| checked(name, found)))
        .await
}

async fn update(State(app): App, Path(name): Name, body: Body) -> Response {
    let updated = async { app.jobs.update(&name, &pipeline(body).await?).await }.await;
    app.job_after(StatusCode::OK, updated.map(|found| checked(name, found))).await
}

async fn turn(State(app): App, Path(name): Name, state: Wanted) -> Response {
    let turned = app.jobs.turn(&name, state).await;
    app.job_after(StatusCode::OK, turned.map(|()| (name, None))).await
}

async fn remove(State(app): App, Path(name): Name) -> Response {
    let removed = app.jobs.remove(&name).await;
    app.reply(StatusCode::OK, removed.map(|()| json!({"name": name})))
}

async fn history(State(app): App, Path(name): Name) -> Response {
    let known = app.jobs.show(&name).await;
    app.reply(StatusCode::OK, known.map(|_| json!({"samples": app.history.of(&name)})))
}

async fn read_letters(State(app): App, Path(name): Name, Query(selection): Selected) -> Response {
    app.reply(StatusCode::OK, letters::page(&app.jobs, &name, selection).await)
}

async fn treat(
    State(app): App,
    Path(name): Name,
    Query(selection): Selected,
    treatment: Treatment,
) -> Response {
    let treated = letters::treat(&app.jobs, &name, selection, treatment).await;
    app.job_after(StatusCode::OK, treated.map(|result| (name, Some(("result", result))))).await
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
