from django.contrib import auth
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_POST

from webapp.accounts.actions import user_of_link


@login_not_required
@require_GET
def sign_in(request: HttpRequest, signature: str) -> HttpResponse:
    user = user_of_link(signature)
    if user is None:
        return render(request, "accounts/signed_out.html", {"bad_link": True}, status=403)
    auth.login(request, user)
    return redirect("home")


@login_not_required
@require_GET
def signed_out(request: HttpRequest) -> HttpResponse:
    return render(request, "accounts/signed_out.html")


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    auth.logout(request)
    return redirect("signed-out")
